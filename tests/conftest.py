import os
import tempfile
from pathlib import Path

import pytest

from lowtide.errors import VendorError

# Test processes share the cores, and none of them should write to the user's own cache.
os.environ.setdefault("OMP_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="lowtide-tests-")
os.environ["LOWTIDE_CACHE_DIR"] = _cache.name
pytest.register_assert_rewrite("support")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A Vulkan driver takes root to install, so `make test` cannot do it."""
    try:
        return (yield)
    except VendorError as error:
        if "Vulkan driver" in str(error) and not any(Path("/usr/share/vulkan/icd.d").glob("*.json")):
            pytest.skip("needs a Vulkan driver")
        raise


def pytest_sessionfinish(session):
    """In CI a skipped test is a failure: it means that a tool is missing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
