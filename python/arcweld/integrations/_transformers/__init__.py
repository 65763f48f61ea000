"""The patches behind `arcweld.integrations.transformers`."""

import sys

from arcweld.integrations._transformers import stored

sys.modules.update({f"{__name__}.{name}": stored for name in stored.MODULES})
