"""The code that is taken to be pure without being watched. It is known by its module's name.

Trusted code depends on its arguments alone, and changes nothing but them. The library's own state
is handled apart, by state/effects.py. Python code of any other module is watched
like the user's, and compiled code of any other module is an obstacle.
"""

import functools
from collections.abc import Mapping
from types import CodeType


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRUSTED = _words("""
    parallel_ad numpy scipy.special scipy.linalg scipy.sparse scipy.fft scipy._lib ml_dtypes
    builtins math cmath operator _operator itertools functools _functools _collections _bisect
    _heapq abc _abc enum types typing _typing numbers contextlib copy dataclasses reprlib re
    logging warnings _warnings _py_warnings
""")
_EXCEPT = _words("""
    numpy.random numpy.testing numpy.ctypeslib numpy.f2py numpy.matlib numpy._core.memmap
    numpy._core.records numpy.lib._npyio_impl numpy.lib._datasource numpy.lib.format
    numpy.lib._format_impl scipy.sparse.linalg scipy.sparse._matrix_io scipy.linalg.interpolative
    scipy.linalg._sketches logging.config logging.handlers
""")
#: The parts of the library that use random numbers, files, clocks or threads.
IMPURE_PARTS = tuple(
    f"parallel_ad.{part}"
    for part in _words("storage. nn.init architecture.documents drawing profiling.profile testing.")
)
#: Functions, methods and classes of trusted modules that do I/O or use a global setting.
IMPURE = _words("""
    open input eval exec compile globals locals breakpoint __import__ memoryview get_type_hints
    fromfile tofile dump memmap datetime64 seterr geterr seterrcall geterrcall setbufsize
    set_printoptions get_printoptions rand random random_array
    redirect_stdout redirect_stderr chdir catch_warnings simplefilter filterwarnings resetwarnings
    register
""")
LOGGING = _words("debug info warning warn error exception critical log getLogger getChild")
_OUR_SETTINGS = _words("""
    seed set_workers get_workers Engine.__init__ Engine.activate Engine.close init register
""")
#: Trusted methods that change their object, and functions that change an argument.
CONTAINER_METHODS = _words("""
    add append appendleft extend extendleft insert remove pop popleft popitem clear reverse rotate
    update setdefault move_to_end discard difference_update intersection_update
    symmetric_difference_update __delitem__
""")
WRITING_METHODS = CONTAINER_METHODS | _words("""
    sort fill put partition resize setfield setflags byteswap at setdiag eliminate_zeros __setitem__
    __iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __imatmul__ __ior__
    __iand__ __ixor__ __ilshift__ __irshift__ __setstate__
""")
WRITING_FUNCTIONS = _words("""
    copyto put place putmask put_along_axis fill_diagonal nan_to_num nditer heappush heappop heapify
    heapreplace heappushpop insort insort_left insort_right setitem delitem iadd isub imul itruediv
    ifloordiv imod ipow imatmul iand ior ixor iconcat ilshift irshift methodcaller
""")
#: How many arguments come before `out`, for NumPy's functions other than ufuncs.
INPUTS = {
    **dict.fromkeys(_words("dot outer round around max min amax amin argmax argmin any all"), 2),
    **dict.fromkeys(_words("choose concatenate stack median ptp"), 2),
    **dict.fromkeys(_words("clip take compress sum prod mean std var cumsum cumprod"), 3),
    **dict.fromkeys(_words("reduce accumulate reduceat"), 4),
}
#: Keywords that let a trusted function change an argument.
WRITING_KEYWORDS = _words("out overwrite_a overwrite_b overwrite_x overwrite_input")
#: Ways to use attributes by computed names. Those in STORES_ANY can also assign them.
STORES_ANY = _words("setattr delattr vars __dict__ __setattr__ __delattr__")
REFLECTIVE_FUNCTIONS = _words("setattr delattr vars getattr hasattr dir attrgetter methodcaller")
REFLECTIVE_ATTRIBUTES = _words("""
    __dict__ __setattr__ __delattr__ __getattribute__ __getstate__ __reduce__ __reduce_ex__ __dir__
    format format_map
""")
#: Functions and methods that compare their arguments, or turn them into text.
COMPARING = _words(
    "str repr ascii format eq ne contains count index __eq__ __ne__ __repr__ __str__"
)
#: A trusted function that uses one of these names reads all the attributes of its arguments.
READS_WHOLE = _words("vars __dict__ __reduce_ex__ __dataclass_fields__ _FIELDS fields")
#: Attributes that lead to the interpreter's state or to raw memory.
UNGUARDABLE = _words("""
    __globals__ __closure__ __builtins__ __subclasses__ __defaults__ __kwdefaults__ f_back f_globals
    f_locals gi_frame tb_frame ctypes tofile
""")


def module_of(namespace: Mapping[str, object]) -> str:
    name = namespace.get("__name__")
    return name if type(name) is str else ""


@functools.cache
def is_trusted(module: str) -> bool:
    if not module or module in _EXCEPT:
        return False
    return module in _TRUSTED or is_trusted(module.rpartition(".")[0])


def is_trusted_code(code: CodeType, scope: Mapping[str, object]) -> bool:
    """Not generated code: the methods from `make_dataclass` may have the globals of `types`."""
    module = module_of(scope)
    return is_trusted(module) and (code.co_filename != "<string>" or is_ours(module))


def is_impure(code: CodeType, module: str) -> bool:
    """Whether code of a trusted module is one of the exceptions."""
    if module.startswith(IMPURE_PARTS):
        return code.co_name != "<module>"
    if module == "logging":
        return code.co_name not in (*LOGGING, "<module>")
    return code.co_qualname in _OUR_SETTINGS if is_ours(module) else code.co_name in IMPURE


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "parallel_ad"
