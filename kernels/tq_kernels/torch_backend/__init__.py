"""The readable reference, and the back end for devices without kernels. It works a row and a few pages at a time."""
