"""Every private name of torch that we use, so that a new release of torch has one folder to be read against."""

# ruff: noqa: F403 (the files only sort the names by subject)
from .autograd import *
from .dispatch import *
from .dynamo import *
from .names import *
from .profiler import *
from .reruns import *
from .tensors import *
from .training import *
