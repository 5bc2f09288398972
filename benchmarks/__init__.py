"""Benchmarks beside other engines. Run one as `python -m benchmarks.NAME`."""

import os

# Before any peer is imported.
os.environ |= {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
