# Paddle 2.6.2 breaks a zlib that is loaded after it, and the plots need one.
import zlib  # noqa: F401
