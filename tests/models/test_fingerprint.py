"""What a declared callable's fingerprint covers, and what it must not depend on."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import toys

HELPER = "SCALE = 1\ndef compute(items): return items\nclass Base: pass\n"
DECLARATION = "\nfrom pytest_leakage import declare\nmodel = declare(embed, version=1)\n"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    checkout = Checkout(tmp_path / "checkout")
    checkout.write({"pyproject.toml": "", "unrelated.py": ""})
    return checkout


class Checkout:
    def __init__(self, path):
        self.path = path

    def write(self, files):
        for name, source in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(source))

    def write_model(self, source):
        self.write({"embedder.py": textwrap.dedent(source) + DECLARATION})

    def append(self, name, text="# edited\n"):
        with (self.path / name).open("a") as file:
            file.write(text)

    def compute_fingerprint(self, prepare=lambda module: None, search_path=()):
        """Import `embedder` as a new process would, and call `prepare` before fingerprinting."""
        with pytest.MonkeyPatch.context() as patch:
            for entry in (".", *search_path):
                patch.syspath_prepend(self.path / entry)
            loaded_names = set(sys.modules)
            try:
                prepare(module := importlib.import_module("embedder"))
                return module.model.compute_fingerprint()
            finally:
                new_modules = {name: sys.modules[name] for name in set(sys.modules) - loaded_names}
                for name in [k for k, v in new_modules.items() if str(self.path.parent) in repr(v)]:
                    del sys.modules[name]

    def copy(self):
        return Checkout(shutil.copytree(self.path, self.path.parent / "other/deeper/clone"))


def in_function(*statements):
    return "def embed(items):\n" + "".join(f"    {statement}\n" for statement in statements)


STATIC_IMPORTS = {
    "module": ("import helper\ndef embed(x): return helper.compute(x)", "helper.py", {}),
    "constant": ("from helper import SCALE\ndef embed(x): return x * SCALE", "helper.py", {}),
    "in function": (in_function("import helper"), "helper.py", {}),
    "transitive cycle": (
        in_function("import first"),
        "helper.py",
        {"first.py": "import second", "second.py": "def f():\n import first, helper as h"},
    ),
    "submodule": (in_function("from pkg import sub"), "pkg/sub.py", {"pkg/__init__.py": ""}),
    "parent package": (in_function("import pkg.sub"), "pkg/__init__.py", {"pkg/sub.py": ""}),
    "relative": (
        in_function("import pkg.inner.a"),
        "pkg/b.py",
        {"pkg/__init__.py": "", "pkg/inner/__init__.py": "", "pkg/inner/a.py": "from .. import b"},
    ),
    "relative in __init__": (
        in_function("import pkg"),
        "pkg/b.py",
        {"pkg/__init__.py": "from .b import SCALE"},
    ),
    "star": (
        "from pkg import *\ndef embed(x): return x",
        "pkg/sub.py",
        {"pkg/__init__.py": "__all__ = ['sub']"},
    ),
    "nested namespace": (in_function("import outer.inner.sub"), "outer/inner/sub.py", {}),
    "literal name": (
        in_function("from importlib import import_module as load", "load('helper')"),
        "helper.py",
        {},
    ),
    "sys.path extended in function": (
        in_function(
            "import sys, os", "sys.path.append(os.path.dirname(__file__) + '/vendor')", "import a"
        ),
        "vendor/helper.py",
        {"vendor/a.py": "import helper"},
    ),
    "base class": (
        "import helper\nclass Model(helper.Base):\n def __call__(self, x): pass\nembed = Model()",
        "helper.py",
        {},
    ),
    "library callable from a factory": (
        "import helper, operator\nembed = operator.itemgetter(helper.SCALE)",
        "helper.py",
        {},
    ),
    "optional module with a syntax error": (
        in_function("try: import broken, absent", "except Exception: import helper"),
        "helper.py",
        {"broken.py": "print 'text'"},
    ),
}


@pytest.mark.parametrize(
    ("source", "helper_path", "other_files"), STATIC_IMPORTS.values(), ids=STATIC_IMPORTS
)
def test_fingerprint_depends_on_imported_modules_only(checkout, source, helper_path, other_files):
    def call_model(module):
        module.model([0, 1])
        importlib.import_module("unrelated")

    checkout.write({helper_path: HELPER, **other_files})
    checkout.write_model(source)
    original = checkout.compute_fingerprint()
    checkout.append("unrelated.py")
    assert checkout.compute_fingerprint(call_model) == original
    assert checkout.copy().compute_fingerprint() == original
    checkout.append(helper_path)
    assert checkout.compute_fingerprint() != original


@pytest.mark.parametrize(
    "statement",
    [
        "import importlib; importlib.import_module(f'plugins.{items}')",
        "import importlib.util; importlib.util.spec_from_file_location('name', items)",
        "import pickle as p; p.loads(items)",
        "items.load('model.pt', weights_only=False)",
    ],
)
def test_dynamic_import_covers_the_project_except_tests_and_environments(checkout, statement):
    excluded = ["tests/test_a.py", "env/lib/a.py", ".tox/a.py"]
    checkout.write(dict.fromkeys(["plugins/a.py", "env/pyvenv.cfg", *excluded], ""))
    checkout.write_model(in_function(statement))
    original = checkout.compute_fingerprint()
    for name in excluded:
        checkout.append(name)
    assert checkout.copy().compute_fingerprint() == original
    checkout.append("plugins/a.py")
    assert checkout.compute_fingerprint() != original


def test_editable_install_with_an_import_hook_is_covered(checkout, monkeypatch):
    class EditableFinder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            location = checkout.path / "../library/source/__init__.py"
            return importlib.util.spec_from_file_location(name, location) if name == "lib" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    checkout.write({"../library/source/__init__.py": "", "../library/source/sub.py": HELPER})
    checkout.write_model(in_function("from lib.sub import compute"))
    original = checkout.compute_fingerprint()
    checkout.append("../library/source/sub.py")
    assert checkout.compute_fingerprint() != original


@pytest.mark.parametrize("changed_name", ["team_model", "team_core"])
def test_reinstalled_distribution_with_the_same_version_is_covered(checkout, changed_name):
    def install(name, content_hash, script_hash):
        directory, requirement = f"site/{name}-1.dist-info", "Requires-Dist: team_core>=1"
        record = f"{name}/__init__.py,sha256={content_hash},0\n../bin/run,sha256={script_hash},9\n"
        checkout.write(
            {
                f"site/{name}/__init__.py": "",
                f"{directory}/METADATA": f"Name: {name}\nVersion: 1\n{requirement}\n",
                f"{directory}/direct_url.json": json.dumps({"url": f"file:///{script_hash}"}),
                f"{directory}/RECORD": f"{record}{name}-1.dist-info/A,sha256={script_hash},1\n",
            }
        )
        return checkout.compute_fingerprint(search_path=["site"])

    checkout.write_model(in_function("import team_model"))
    install("team_core", "old", "a")
    original = install("team_model", "old", "a")
    assert install(changed_name, "old", "b") == original != install(changed_name, "new", "b")


def test_paths_inside_the_checkout_do_not_depend_on_its_location(checkout):
    checkout.write_model("""
        import os, pathlib
        ROOT, SEPARATOR = pathlib.Path(__file__).parent, '/'
        WEIGHTS = os.path.join(ROOT, os.environ.get("VARIANT", "a"), "weights.pt")
        def embed(items): return ROOT, WEIGHTS, __file__, SEPARATOR
    """)
    original = checkout.compute_fingerprint()
    assert checkout.copy().compute_fingerprint() == original
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VARIANT", "b")
        assert checkout.compute_fingerprint() != original


@pytest.mark.parametrize(
    ("name", "value"), [("SCALE", 2), ("compute", toys.embed_colors)], ids=["constant", "function"]
)
def test_helper_attribute_replaced_at_run_time_is_covered(checkout, name, value):
    checkout.write({"helper.py": "SCALE = 1\ndef compute(items): return items * SCALE"})
    checkout.write_model("import helper\ndef embed(items): return helper.compute(items)")
    patched = checkout.compute_fingerprint(lambda module: setattr(module.helper, name, value))
    assert patched != checkout.compute_fingerprint()


def test_caches_and_counters_of_a_helper_are_ignored(checkout):
    helper = """
        CALLS, call_count, network = [], 0, None
        def compute(items):
            global call_count, network
            call_count, network = call_count + 1, network or object()
            CALLS.append(items)
    """
    checkout.write({"helper.py": helper})
    checkout.write_model("import helper\ndef embed(items): return helper.compute(items)")
    used = checkout.compute_fingerprint(lambda module: module.model([1]))
    assert used == checkout.compute_fingerprint()


HELPER_CALL = "import helper\ndef embed(items): return helper.compute(items)"
REGISTRY_CLASS = """
class Registry:
    def __init__(self): self.steps, self.call_count = [], 0
    def register(self, step): self.steps.append(step)
    def run(self): self.call_count += 1
STEPS = Registry()
register = STEPS.register"""


@pytest.mark.parametrize(
    ("definition", "statement"),
    [
        ("STEPS = []\ndef register(step): STEPS.append(step)", "list(STEPS)"),
        ("STEPS = {}\ndef register(step): STEPS['a'] = [step]", "STEPS['a']"),
        ("STEPS = {}\ndef register(step): STEPS['a'] = step", "STEPS[len(items)] = 1"),
        (REGISTRY_CLASS, "STEPS.run()"),
    ],
    ids=["list", "nested", "also a cache", "instance"],
)
def test_step_registered_by_another_module_is_covered(checkout, definition, statement):
    def register_step(module):
        importlib.import_module("steps")

    checkout.write(
        {
            "helper.py": f"{definition}\ndef compute(items): {statement}",
            "steps.py": "import helper\n@helper.register\ndef brighten(x): return x\n",
        }
    )
    checkout.write_model(HELPER_CALL)
    original = checkout.compute_fingerprint(register_step)
    used = checkout.copy().compute_fingerprint(lambda m: (register_step(m), m.model([1])))
    checkout.append("steps.py")
    assert used == original != checkout.compute_fingerprint(register_step)


@pytest.mark.parametrize(
    ("definition", "target", "statement"),
    [
        ("S = {}", "S['gain']", "pass"),
        ("S = {'a': [0]}", "S['a'][0]", "local = {}; local['a'] = S"),
        ("S = {'calls': 0}", "S['gain']", "S['calls'] += 1; S['model'] = object()"),
        ("import types; S = types.SimpleNamespace()", "S.gain", "S.last = items"),
        ("import numpy; S = numpy.zeros(1)", "S[0]", "pass"),
        ("class Config:\n def load(self): self.net = 1\nS = Config()", "S.gain", "S.load()"),
        ("class Config: gain = 0", "Config.gain", "pass"),
        ("from dataclasses import *; S = make_dataclass('A', ['a'], slots=True)(0)", "S.a", "pass"),
    ],
)
def test_setting_assigned_by_another_module_is_covered(checkout, definition, target, statement):
    def compute_fingerprint(gain, call_count):
        def prepare(module):
            exec(f"{target} = {gain}", vars(module.helper))
            for _ in range(call_count):
                module.model([1])

        return checkout.compute_fingerprint(prepare)

    checkout.write({"helper.py": f"{definition}\ndef compute(items): {statement}; return {target}"})
    checkout.write_model(HELPER_CALL)
    assert compute_fingerprint(1, 0) == compute_fingerprint(1, 2) != compute_fingerprint(3, 0)


@pytest.mark.parametrize(
    "statement",
    [
        "MEMO[len(items)] = 1",
        "MEMO[f'size {len(items)}'] = lambda: 1",
        "MEMO['model'] = Exception()",
        "MEMO.setdefault('sizes', []).append(1)",
        "(MEMO\n  .update(size=1))",
        "MEMO['nested'][len(items)] = 1",
        "MEMO['list'].append(1)",
        "global MEMO; MEMO = MEMO | {'size': 1}",
    ],
)
def test_memo_cache_filled_by_another_function_is_ignored(checkout, statement):
    helper = "MEMO = {'nested': {}, 'list': []}\ndef compute(items): return len(MEMO), fill(items)"
    checkout.write({"helper.py": f"{helper}\ndef fill(items): {statement}"})
    checkout.write_model(HELPER_CALL)
    used = checkout.compute_fingerprint(lambda module: module.model([1]))
    assert used == checkout.compute_fingerprint()


def test_code_loaded_before_an_edit_does_not_get_the_fingerprint_of_the_edited_code(checkout):
    checkout.write({"helper.py": HELPER})
    checkout.write_model("import helper\ndef embed(items): return helper.compute(items)")
    edit = "def compute(items): return 2 * items\n"
    outdated = checkout.compute_fingerprint(lambda module: checkout.append("helper.py", edit))
    assert outdated != checkout.compute_fingerprint()


def test_files_of_a_nested_declaration_and_their_imports_are_covered(checkout):
    checkout.write({"weights.bin": "", "network.py": "import helper", "helper.py": HELPER})
    checkout.write_model("""
        from pathlib import Path
        from pytest_leakage import declare
        inner = declare(len, files=[Path(__file__).with_name(n) for n in ("weights.bin", "network.py")])
        def embed(items): return inner(items)
    """)  # noqa: E501
    fingerprints = {checkout.compute_fingerprint()}
    for name in ("weights.bin", "helper.py"):
        checkout.append(name)
        fingerprints.add(checkout.compute_fingerprint())
    assert len(fingerprints) == 3


def test_module_that_calls_a_declaring_factory_is_covered(checkout):
    factory = """
        from pytest_leakage import declare
        class Resizer:
            def __init__(self, side): self.side = side
        def create_model(resizer): return declare(lambda items: resizer.side, version=1)
    """
    fingerprints = set()
    for side in (112, 112, 224):
        source = f"from factory import *\nmodel = create_model(Resizer({side}))"
        checkout.write({"factory.py": factory, "embedder.py": source})
        fingerprints.add(checkout.compute_fingerprint())
    assert len(fingerprints) == 2


def test_adapter_subclass_covers_its_helpers_and_weights_but_not_its_loaded_model(checkout):
    subclass = """
        from pathlib import Path
        from pytest_leakage.models.base import Adapter
        from pytest_leakage.models.devices import ResolvedDevice
        class Custom(Adapter):
            name, extra, modules, distributions = "custom", "", (), ()
            def get_settings(self): return {}
            def get_weight_files(self): return [Path(__file__).with_name("weights.bin")]
            def resolve_device(self, request): return ResolvedDevice("cpu", "float32")
            def _load_model(self, device): return [1]
            def _run_model(self, model, images, device): import helper
    """
    checkout.write({"custom.py": subclass, "helper.py": HELPER, "weights.bin": ""})
    checkout.write_model("import custom\nembed = custom.Custom()")
    fingerprints = {
        checkout.compute_fingerprint(),
        checkout.copy().compute_fingerprint(lambda module: module.model([toys.generate_image(0)])),
    }
    assert len(fingerprints) == 1
    for name in ("weights.bin", "helper.py"):
        checkout.append(name)
        fingerprints.add(checkout.compute_fingerprint())
    assert len(fingerprints) == 3


def test_fingerprint_is_equal_across_processes_and_imports_nothing(checkout):
    checkout.write({"helper.py": "import sklearn\nraise RuntimeError"})
    source = in_function("import helper", "return items in {'a', 'b', 'c', 'd'}")
    checkout.write_model(f"import sys\n{source}")
    script = "from embedder import *; print(model.compute_fingerprint(), 'sklearn' in sys.modules)"
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=checkout.path, env=environment, text=True
    )
    assert output.split() == [checkout.compute_fingerprint(), "False"]


@pytest.mark.parametrize(
    ("module", "options"), [("conftest", []), ("test_gate", ["--import-mode=importlib"])]
)
def test_edited_helper_is_embedded_again_although_no_sample_would_differ(project, module, options):
    toys.write_faces(project.path / "faces", 20, tint=15)
    project.write_settings(probe_set="faces/labels.csv")
    project.write_gates("auc=0.55")
    project.write("helper", "def compute(images): return toys.embed_colors(images)")
    fixture = """
        def embed_images(images):
            import helper
            return helper.compute(images)
        @pytest.fixture(scope="session")
        def leakage_embedder(): return declare(embed_images, version=1)
    """
    project.write("conftest", "")
    Checkout(project.path).append(f"{module}.py", textwrap.dedent(fixture))

    def count_embedded_items():
        project.run(*options)
        return project.measurement["timings"]["items_embedded"]

    assert [count_embedded_items(), count_embedded_items()] == [40, 0]
    Checkout(project.path).append("helper.py", "\n# edited")
    assert count_embedded_items() == 40
