"""The readable reference, and the back end for devices without kernels. It works a few pages at a time."""
