"""TorchServe's system_metrics_cmd for AMD GPUs: its own collector, with sysfs for nvidia-smi."""

import logging
import sys

from ts.metrics import system_metrics
from ts.metrics.dimension import Dimension
from ts.metrics.metric import Metric
from ts.metrics.process_memory_metric import check_process_mem_usage

import ortrocm
from ortrocm.metrics import Collector


def gpu_metrics():
    families = {family.name: family.samples for family in Collector().collect()}
    for device in ortrocm.devices():
        labels = [Dimension("Level", "Host"), Dimension("device_id", device.index)]
        try:
            memory = ortrocm.memory_info(device, source="sysfs")
        except ortrocm.ProbeError as error:
            print(error, file=sys.stderr)  # TorchServe logs it
        else:
            yield Metric("GPUMemoryUsed", memory.used / 2**20, "MB", labels)
            yield Metric(
                "GPUMemoryUtilization", 100 * memory.used / memory.total, "percent", labels
            )
        for sample in families["ortrocm_gpu_utilization_ratio"]:
            if sample.labels["gpu"].startswith(device.pci_address):
                yield Metric("GPUUtilization", round(100 * sample.value), "percent", labels)
                break


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    system_metrics.system_metrics.extend(gpu_metrics())
    system_metrics.collect_all(system_metrics, num_of_gpu=0)
    check_process_mem_usage(sys.stdin)
