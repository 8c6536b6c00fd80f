import os
import subprocess
import sys

from actors import checkpoint
from serve_app.cli.cluster import _export_ray_env_vars


def get_imported_modules(module_name):
    """Return the names in `sys.modules` after a new interpreter imports `module_name`."""
    code = f"import sys, {module_name}; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())


def test_app_module_imports_no_replica_dependencies():
    imported_modules = get_imported_modules("serve_app.app")
    assert "serve_app.ingress" in imported_modules
    assert not {"torch", "transformers", "numba", "llguidance", "outlines", "outlines_core"} & imported_modules


def test_compiler_imports_outlines_core_but_not_outlines():
    """`outlines` is installed only with the test group."""
    imported_modules = get_imported_modules("actors.grammar.fork_server")
    assert "outlines_core" in imported_modules
    assert not {"outlines", "transformers", "torch"} & imported_modules


def test_export_ray_env_vars_moves_only_ray_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    ray_only_env = {"env_vars": {"RAY_A": "1", "__RAY_B": "2"}}
    mixed_env = {"env_vars": {"RAY_C": "3", "HF_TOKEN": "4"}, "pip": []}
    for runtime_env in (ray_only_env, mixed_env, None):
        _export_ray_env_vars(runtime_env)
    assert ray_only_env == {}
    assert mixed_env == {"env_vars": {"HF_TOKEN": "4"}, "pip": []}
    assert os.environ == {"RAY_A": "1", "__RAY_B": "2", "RAY_C": "3"}


def test_download_progress_is_logged_only_after_interval(monkeypatch, capsys):
    lines = []
    monkeypatch.setattr(checkpoint.logger, "info", lambda text, *values: lines.append(text % values))
    for interval_s in (1000, 0):
        monkeypatch.setattr(checkpoint, "_PROGRESS_INTERVAL_S", interval_s)
        for name, unit in (("download", "B"), ("download.transfer", "B"), ("files", "it")):
            with checkpoint._DownloadProgressLogger(name=name, unit=unit) as bar:
                bar.total = 2e9
                bar.update(5e8)
    assert lines == ["Downloaded 0.50 of 2.00 GB"]
    assert not capsys.readouterr().err
