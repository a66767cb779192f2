"""The GPUs to compile for. The figures are from NVIDIA's data sheets and CUDA programming guide."""

from __future__ import annotations

from typing import NamedTuple


class GPU(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float  # the boost clock
    gigabytes_per_second: float
    float_lanes: int  # float32 results of a multiprocessor in a clock cycle
    resident_threads: int  # on a multiprocessor
    shared_kilobytes: int  # for a thread block

    @property
    def bytes_per_cycle(self) -> float:
        """Each multiprocessor's share of the bandwidth."""
        return self.gigabytes_per_second / self.gigahertz / self.multiprocessors


GPUS = {
    "A100": GPU("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 2039, 64, 2048, 163),
    "RTX 3090": GPU("NVIDIA GeForce RTX 3090", (8, 6), 82, 1.70, 936, 128, 1536, 99),
    "RTX 4090": GPU("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52, 1008, 128, 1536, 99),
    "L4": GPU("NVIDIA L4", (8, 9), 58, 2.04, 300, 128, 1536, 99),
    "H100": GPU("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 3352, 128, 2048, 227),
    "B200": GPU("NVIDIA B200", (10, 0), 148, 1.96, 7700, 128, 2048, 227),
    "RTX 5090": GPU("NVIDIA GeForce RTX 5090", (12, 0), 170, 2.41, 1792, 128, 1536, 99),
}


def target_config(gpu: GPU) -> str:
    """As XLA's `GpuTargetConfigProto` describes a device to compile for."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        gpu_device_info {{
          name: "{gpu.name}"
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {gpu.multiprocessors}
          fpus_per_core: {gpu.float_lanes}
          clock_rate_ghz: {gpu.gigahertz}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {gpu.resident_threads}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {1024 * gpu.shared_kilobytes}
          shared_memory_per_core: {1024 * (gpu.shared_kilobytes + 1)}
          l2_cache_size: {50 * 2**20}
          device_memory_size: {80 * 2**30}
          memory_bandwidth: {int(gpu.gigabytes_per_second * 1e9)}
          driver_version: "13.0.0"
          runtime_version: "13.0.0"
          compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.10.0"
        }}"""
