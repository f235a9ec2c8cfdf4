"""Where DeepPrivacy2's own results lie. Apart from gan_helpers, which must run without pytest."""

from pathlib import Path

import pytest

REFERENCE = Path(__file__).parents[3] / "shared/reference/deepprivacy2"
needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="needs DeepPrivacy2's results in shared/reference"
)
