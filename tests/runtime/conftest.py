from tests.graph.conftest import require_kernels_and_disable_grad  # noqa: F401 - autouse fixture
