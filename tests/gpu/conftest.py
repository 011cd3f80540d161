from tests.targets import TARGETS
from tests.targets.base import fixture_over

# As `target`, for each backend on a real GPU. It skips with a reason where there is none.
gpu = fixture_over([target for target in TARGETS if target.device == "cuda"])
