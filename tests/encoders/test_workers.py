import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.workers import OomBatchSplitter, map_on_cores, map_with_prefetch
from wardround.errors import EncoderError


def test_map_with_prefetch_bounds_the_submitted_tasks():
    tasks = iter(range(1000))
    results = map_with_prefetch(lambda task: 2 * task, tasks, ThreadPoolExecutor(3), prefetch_count=5)
    assert [next(results) for _ in range(4)] == [0, 2, 4, 6]
    results.close()
    assert next(tasks) == 9


def test_map_on_cores_uses_one_thread_per_worker_and_restores_the_thread_count():
    thread_count, barrier = torch.get_num_threads(), threading.Barrier(2, timeout=60)

    def run_task(task):
        barrier.wait()
        return task, torch.get_num_threads()

    torch.set_num_threads(2)
    try:
        assert list(map_on_cores(run_task, range(6))) == [(task, 1) for task in range(6)]
        with ThreadPoolExecutor(1) as executor:
            assert (torch.get_num_threads(), executor.submit(torch.get_num_threads).result()) == (2, 2)
    finally:
        torch.set_num_threads(thread_count)


def create_splitter(max_batch_size, batch_sizes):
    def encode(batch):
        batch_sizes.append(len(batch))
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError
        return np.array(batch) * 2

    return OomBatchSplitter(encode)


def test_oom_batch_splitter_halves_and_retains_the_batch_size():
    encode = create_splitter(3, batch_sizes := [])
    for _ in range(2):
        np.testing.assert_array_equal(encode(range(8)), 2 * np.arange(8))
    assert batch_sizes == [8, 4] + [2] * 8
    with pytest.raises(EncoderError, match="WARDROUND_DEVICE=cpu"):
        create_splitter(0, [])(range(8))


@pytest.mark.parametrize(("free_bytes", "scale"), [(2**20, 1), (6 * 2**30, 6), (80 * 2**30, 32)])
def test_get_batch_scale_follows_free_gpu_memory(monkeypatch, free_bytes, scale):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 80 * 2**30))
    assert DeviceConfig(torch.device("cuda"), torch.bfloat16).get_batch_scale() == scale


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_transfer_batches_preserves_content_and_order():
    batches = torch.randint(256, (7, 64, 224, 224), dtype=torch.uint8)
    transferred = DeviceConfig(torch.device("cuda"), torch.float32).transfer_batches(batches)
    assert torch.equal(torch.stack([batch.cpu() for batch in transferred]), batches)


@pytest.mark.parametrize(
    ("flag", "has_kernels", "dtype"),
    [("avx2", True, torch.float32), ("amx_bf16", True, torch.bfloat16), ("avx512_bf16", False, torch.float32)],
)
def test_get_device_config_selects_bfloat16_only_with_native_support(monkeypatch, flag, has_kernels, dtype):
    monkeypatch.delenv("WARDROUND_PRECISION", raising=False)
    monkeypatch.setenv("WARDROUND_DEVICE", "cpu")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    monkeypatch.setattr("wardround.encoders.device.has_onednn", lambda dtype: has_kernels)
    assert get_device_config().dtype == dtype
