"""Tests that cannot run here are not collected. That goes by the device, never by a refusal."""

import jax

from lrnjax._core.jax_compat import device_target

collect_ignore = []
if jax.__version_info__ < (0, 11, 2):
    collect_ignore = ["test_lowering.py", "test_device.py", "test_pool_device.py"]
elif (device_target(jax.devices()[0]).compute_capability or (0, 0)) < (8, 0):
    collect_ignore = ["test_device.py", "test_pool_device.py"]
