import os

# The libraries must look for no hub and no accelerator, and report to nobody.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DS_ACCELERATOR"] = "cpu"
