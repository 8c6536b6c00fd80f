import pytest
import torch

from actors.worker.quantization import quantize


@pytest.mark.parametrize(("load_average", "expected_thread_count"), [(0, 2), (10_000, 1)])
def test_quantize_uses_one_thread_only_under_load(monkeypatch, request, load_average, expected_thread_count):
    thread_counts = []
    quantize_int8 = quantize._quantize_int8

    def record_thread_count(weight):
        thread_counts.append(torch.get_num_threads())
        return quantize_int8(weight)

    monkeypatch.setattr(quantize, "_quantize_int8", record_thread_count)
    monkeypatch.setattr("os.getloadavg", lambda: (load_average,) * 3)
    initial_thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(initial_thread_count))
    torch.set_num_threads(2)
    quantize.quantize(torch.ones(4, 64), "int8")
    assert thread_counts == [expected_thread_count]
    assert torch.get_num_threads() == 2
