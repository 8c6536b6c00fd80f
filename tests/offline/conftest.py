import pytest

from benchmarks.harness.tiny_model import save_tiny_model


@pytest.fixture(scope="session")
def tiny_directory(smollm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    save_tiny_model(directory, smollm_directory)
    return directory
