import os

pytest_plugins = ["tests.support.object_stores", "tests.support.runs", "tests.support.webhooks"]

# No test may call out, whatever the libraries' defaults are.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", RAY_USAGE_STATS_ENABLED="0", WANDB_MODE="offline")
# By default torch's idle threads spin, on cores that other tests need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


collect_ignore = ["gpu"]  # `make test-gpu` runs these without this file, which needs more packages.
