def describe(x):
    return x.cumsum(0)  # @cumsum
