"""No torch: for what debugpy does by itself."""

import os
import sys


def double(number):
    doubled = number * 2  # @inside
    return doubled


total = 0  # @first
for i in range(5):
    total += double(i)  # @loop
    seen = total  # @after_call
print("total", total, sys.argv[1:], os.environ.get("GREETING"))  # @last
if "raise" in sys.argv:
    raise ValueError("on purpose")  # @raise
sys.exit(7)
