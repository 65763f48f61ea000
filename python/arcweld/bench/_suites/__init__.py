"""The built-in suites, one module a family. `arcweld bench` finds every `Suite` at the top level of each."""
