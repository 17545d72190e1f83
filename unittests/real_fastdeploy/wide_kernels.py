"""The references in FastDeploy's op tests use 16-bit kernels that Paddle has only for a GPU."""

import functools

import paddle

_SHORT = paddle.float16, paddle.bfloat16
_ARITHMETIC = "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "matmul", "pow", "neg"
_OPERATORS = *_ARITHMETIC, "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem"


def _mapped(value, convert):
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, convert) for item in value)
    return convert(value)


def _in_float32(function, arguments, keywords):
    """Return the call's result in its 16-bit dtype, or None if it has no such argument."""
    dtypes = []

    def widen(value):
        dtype = value.dtype if paddle.is_tensor(value) else value
        if not any(dtype is short or (type(dtype) is type(short) and dtype == short) for short in _SHORT):
            return value
        dtypes.append(dtype)
        return value.astype("float32") if paddle.is_tensor(value) else paddle.float32

    def narrow(value):
        return value.astype(dtypes[0]) if paddle.is_tensor(value) and value.dtype == paddle.float32 else value

    arguments, keywords = _mapped(arguments, widen), {key: _mapped(keywords[key], widen) for key in keywords}
    return _mapped(function(*arguments, **keywords), narrow) if dtypes else None


def _with_fallback(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            if "is not registered" not in str(error):
                raise
            if (result := _in_float32(function, arguments, keywords)) is None:
                raise
            return result

    return call


def fall_back_on_float32():
    """Each of Paddle's functions that finds no kernel then computes in float32."""
    for owner in (paddle, paddle.nn.functional, paddle._C_ops, paddle.Tensor):
        for name in dir(owner):
            is_public = not name.startswith("_") and not name.endswith("_") and name not in ("astype", "cast")
            function = getattr(owner, name, None) if is_public or name.strip("_") in _OPERATORS else None
            if callable(function) and not isinstance(function, type):
                setattr(owner, name, _with_fallback(function))
