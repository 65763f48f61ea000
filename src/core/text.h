// The text of error messages.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace arcweld {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Range, class Describe>
std::string join(const Range& items, std::string_view separator, Describe describe) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, describe(item));
  return text;
}

}  // namespace arcweld
