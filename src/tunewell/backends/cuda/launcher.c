/* The warm call of a CUDA or HIP kernel, for arrays that are on the device already.
 *
 * It boils the arguments down to a key, and launches what Python has put in the table for that key. Every other
 * call, and one that goes wrong at any step, is handed to Python, which knows the rules and words the errors.
 *
 * It declares the few functions of CPython that it needs, so it builds without Python.h and serves every version.
 * gate.py says what the tuples hold.
 */
typedef __PTRDIFF_TYPE__ ssize;
typedef unsigned long long u64;
typedef struct object { ssize references; struct object *type; } object;
typedef struct { const char *name; void *function; int flags; const char *doc; } method;

extern object PyTuple_Type, PyUnicode_Type, _Py_NoneStruct, *PyExc_Exception;
object *PyCFunction_NewEx(method *, object *, object *);
object *PyObject_Vectorcall(object *, object *const *, __SIZE_TYPE__, object *);
object *PyObject_GetAttr(object *, object *), *PyDict_GetItemWithError(object *, object *);
object *PyTuple_New(ssize), *PyTuple_GetItem(object *, ssize), *PyList_GetItem(object *, ssize);
object *PyLong_FromLong(long), *PyErr_Occurred(void);
ssize PyTuple_Size(object *);
char *PyBytes_AsString(object *);
u64 PyLong_AsUnsignedLongLong(object *);
int PyTuple_SetItem(object *, ssize, object *), PyContextVar_Get(object *, object *, object **);
int PyUnicode_Compare(object *, object *), PyErr_ExceptionMatches(object *);
void PyErr_Clear(void), Py_IncRef(object *), Py_DecRef(object *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);

enum { STATE, KINDS, NAMES, SCOPE, SLOWER, READERS }; /* a gate. A reader gives a number's kind, or is None. */
enum { WATCHED, TABLE };                             /* its state, which is the one item of a list */
enum { ADDRESS, TRAITS, TRAITS_AND_LAYOUT };         /* a kind of array */
enum { LAUNCH, PACK, STREAM, DEVICE, STREAM_PATH };  /* an entry of the table, unless it is a function */
enum { MOST_ARGUMENTS = 64, MOST_PARTS = 12 * MOST_ARGUMENTS, ALIGNMENT = 16, SLOT = 8 };

typedef struct {
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, u64, void **, void **);
    int (*current_context)(u64 *);
    void *function;
    u64 context;
    unsigned grid[3], block[3], shared;
} launch;

/* It owns `values`, which are numbers and addresses, and the `parts` of the key. */
typedef struct { object *values[MOST_ARGUMENTS], *parts[MOST_PARTS]; ssize count, length; } reading;

static object *kept(object *value) { return Py_IncRef(value), value; }

/* A step is the name of an attribute, or a function. */
static object *follow(object *path, object *value) {
    Py_IncRef(value);
    for (ssize at = 0, steps = PyTuple_Size(path); value && at < steps; at++) {
        object *step = PyTuple_GetItem(path, at), *from = value;
        value = step->type == &PyUnicode_Type ? PyObject_GetAttr(from, step) : PyObject_Vectorcall(step, &from, 1, 0);
        Py_DecRef(from);
    }
    return value;
}

static int note(reading *call, object *part) { return part && (call->parts[call->length++] = part); }

static int read_argument(reading *call, object *kinds, int is_watched, object *reader, object *value) {
    object *kind = PyDict_GetItemWithError(kinds, value->type);
    if (!kind) return 0;
    note(call, kept(value->type));
    if (kind == &_Py_NoneStruct) {
        call->values[call->count++] = kept(value);
        if (is_watched) return note(call, kept(value));
        return reader == &_Py_NoneStruct || note(call, PyObject_Vectorcall(reader, &value, 1, 0));
    }
    object *address = follow(PyTuple_GetItem(kind, ADDRESS), value);
    if (!address) return 0;
    call->values[call->count++] = address;
    note(call, PyLong_FromLong(PyLong_AsUnsignedLongLong(address) % ALIGNMENT));
    if (PyErr_Occurred()) return 0;
    object *paths = PyTuple_GetItem(kind, is_watched ? TRAITS_AND_LAYOUT : TRAITS);
    for (ssize at = 0, count = PyTuple_Size(paths); at < count; at++)
        if (!note(call, follow(PyTuple_GetItem(paths, at), value))) return 0;
    return 1;
}

static object *key_of(reading *call, object *gate, object *state, object *const *values, ssize count) {
    object *watched = PyTuple_GetItem(state, WATCHED), *kinds = PyTuple_GetItem(gate, KINDS), *scope = 0;
    call->count = call->length = 0;
    int is_read = !PyContextVar_Get(PyTuple_GetItem(gate, SCOPE), 0, &scope) && note(call, scope);
    const char *is_watched = PyBytes_AsString(watched);
    for (ssize at = 0; is_read && at < count; at++)
        is_read = read_argument(call, kinds, is_watched[at], PyTuple_GetItem(PyTuple_GetItem(gate, READERS), at), values[at]);
    object *key = is_read ? PyTuple_New(call->length) : 0;
    for (ssize at = 0; at < call->length; at++) key ? (void)PyTuple_SetItem(key, at, call->parts[at]) : Py_DecRef(call->parts[at]);
    return key;
}

static void release(reading *call) {
    for (ssize at = 0; at < call->count; at++) Py_DecRef(call->values[at]);
}

static int read_stream(object *entry, u64 *handle) {
    object *device = PyTuple_GetItem(entry, DEVICE);
    object *stream = PyObject_Vectorcall(PyTuple_GetItem(entry, STREAM), &device, 1, 0);
    object *number = stream ? follow(PyTuple_GetItem(entry, STREAM_PATH), stream) : 0;
    if (number) *handle = PyLong_AsUnsignedLongLong(number);
    Py_DecRef(number);
    Py_DecRef(stream);
    return !PyErr_Occurred();
}

static int launched(object *entry, const reading *call) {
    const launch *it = (void *)PyBytes_AsString(PyTuple_GetItem(entry, LAUNCH));
    u64 stream, context = 0;  /* HIP writes only its low half. */
    if (it->current_context(&context) || context != it->context || !read_stream(entry, &stream)) return 0;
    object *packed = PyObject_Vectorcall(PyTuple_GetItem(entry, PACK), call->values, call->count, 0);
    if (!packed) return 0;
    void *slots[MOST_ARGUMENTS];
    char *first = PyBytes_AsString(packed);
    for (ssize at = 0; at < call->count; at++) slots[at] = first + at * SLOT;
    void *thread = PyEval_SaveThread();  /* A launch waits when the stream's queue is full. */
    int status = it->launch(it->function, it->grid[0], it->grid[1], it->grid[2], it->block[0], it->block[1], it->block[2],
                            it->shared, stream, slots, 0);
    PyEval_RestoreThread(thread);
    Py_DecRef(packed);
    return !status;
}

/* Puts the arguments in the order of `wanted`, if they are just those. */
static int arrange(object **arranged, object *wanted, object *const *values, ssize positional, object *names) {
    ssize count = PyTuple_Size(wanted), named = names ? PyTuple_Size(names) : 0;
    if (positional + named != count) return 0;
    for (ssize at = 0; at < count; at++) {
        ssize from = at < positional ? at : positional;
        while (at >= positional && PyUnicode_Compare(PyTuple_GetItem(names, from - positional), PyTuple_GetItem(wanted, at)))
            if (++from == count) return 0;
        arranged[at] = values[from];
    }
    return 1;
}

static object *call_kernel(object *gate, object *const *values, ssize positional, object *names) {
    object *arranged[MOST_ARGUMENTS], *wanted = PyTuple_GetItem(gate, NAMES);
    if (arrange(arranged, wanted, values, positional, names)) {
        /* Another thread may replace the state, or clear its table, whenever this one calls out. */
        object *state = kept(PyList_GetItem(PyTuple_GetItem(gate, STATE), 0)), *result = 0;
        reading call;
        object *key = key_of(&call, gate, state, arranged, PyTuple_Size(wanted));
        object *entry = kept(key ? PyDict_GetItemWithError(PyTuple_GetItem(state, TABLE), key) : 0);
        int is_function = entry && entry->type != &PyTuple_Type;
        if (is_function) result = PyObject_Vectorcall(entry, arranged, call.count, 0);
        else if (entry && launched(entry, &call)) result = kept(&_Py_NoneStruct);
        else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(); /* Ctrl-C goes on up. */
        release(&call);
        Py_DecRef(entry);
        Py_DecRef(key);
        Py_DecRef(state);
        if (result || PyErr_Occurred()) return result;
    }
    return PyObject_Vectorcall(PyTuple_GetItem(gate, SLOWER), values, positional, names);
}

/* Takes a state, then the arguments. Gives their key, or None. */
static object *read_key(object *gate, object *const *values, ssize count, object *names) {
    reading call;
    object *key = key_of(&call, gate, values[0], values + 1, count - 1);
    PyErr_Clear();
    release(&call);
    return key ? key : kept(&_Py_NoneStruct);
}

enum { FAST_CALL_WITH_KEYWORDS = 0x80 | 0x02 };
static method methods[] = {
    {"launch", (void *)call_kernel, FAST_CALL_WITH_KEYWORDS, 0},
    {"key", (void *)read_key, FAST_CALL_WITH_KEYWORDS, 0},
};

__attribute__((visibility("default")))
object *tunewell_gate_function(object *gate, int which) { return PyCFunction_NewEx(&methods[which], gate, 0); }
