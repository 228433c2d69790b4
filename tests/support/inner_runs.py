"""What the pytest runs inside our tests share with the outer one."""

import sys

from _pytest import pytester

# Being installed is enough for pytest-randomly to shuffle and reseed every run.
DISABLED_PLUGIN_OPTIONS = "-p no:randomly -p no:cov"


def keep_libraries_loaded(patch, projects):
    """pytester forgets modules first imported inside a run, and compiled ones cannot load twice.

    With this it forgets only those under the directory `projects`.
    """

    def is_library(name):
        spec = getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None)
        if spec is None or sys.modules[name] is None:  # a test's stub
            return False
        locations = [spec.origin or "", *(spec.submodule_search_locations or ())]
        return not any(str(location).startswith(str(projects)) for location in locations)

    snapshot = pytester.SysModulesSnapshot
    patch.setattr(pytester, "SysModulesSnapshot", lambda preserve: snapshot(is_library))
