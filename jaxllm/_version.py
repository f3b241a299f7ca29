import time

__version__ = "0.1.0"
IMPORTED_AT = time.time()  # source that has changed since may not be what this process runs
