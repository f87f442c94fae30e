/* The warm call of every C kernel.
 *
 * It boils the arguments down to a key: dtypes, layouts, alignments, and each number or its kind. Python has checked
 * a call with each key that is in the table, so only the ranges of numbers and the sizes of arrays are left to check.
 * Whatever is unusual goes to Python, which knows the rules and words the errors.
 *
 * It declares the few functions of CPython that it needs, so it builds without Python.h and serves every
 * version. `layouts_are_known` confirms the layouts below before this file is used.
 */
typedef __PTRDIFF_TYPE__ ssize;
typedef long long i64;
typedef struct object { ssize references; struct object *type; } object;
typedef struct { const char *name; void *function; int flags; const char *doc; } method;

extern object PyLong_Type, PyFloat_Type, PyBool_Type, _Py_NoneStruct, _Py_FalseStruct, *PyExc_Exception;
object *PyCFunction_NewEx(method *, object *, object *);
object *PyObject_Vectorcall(object *, object *const *, __SIZE_TYPE__, object *);
object *PyObject_GetAttr(object *, object *);
object *PyTuple_GetItem(object *, ssize), *PyDict_GetItem(object *, object *);
object *PyBytes_FromStringAndSize(const char *, ssize);
object *PyLong_FromLongLong(i64), *PyLong_FromUnsignedLongLong(unsigned long long);
object *PyFloat_FromDouble(double), *PyBool_FromLong(long), *PyErr_Occurred(void);
object *PyTuple_New(ssize), *PyDict_New(void);
int PyTuple_SetItem(object *, ssize, object *), PyDict_SetItem(object *, object *, object *), PyErr_ExceptionMatches(object *);
ssize PyTuple_Size(object *);
char *PyBytes_AsString(object *);
i64 PyLong_AsLongLongAndOverflow(object *, int *);
double PyFloat_AsDouble(object *);
int PyType_IsSubtype(object *, object *), PyContextVar_Get(object *, object *, object **);
int PyUnicode_Compare(object *, object *);
void PyErr_Clear(void), Py_IncRef(object *), Py_DecRef(object *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);

typedef struct { object head, *scalar; char kind, code, byte_order; } numpy_dtype;
typedef struct { object head; char *data; int rank; ssize *shape, *strides; object *base; numpy_dtype *dtype; int flags; } numpy_array;
enum { C_ORDER = 1, F_ORDER = 2, ALIGNED = 0x100, WRITABLE = 0x400 };

typedef struct {
    char *data;
    int device, device_index, rank;
    unsigned char code, bits;
    unsigned short lanes;
    i64 *shape, *strides, offset;
} dl_tensor;
typedef struct { int major, minor; void *older, *unused[3]; int (*describe)(object *, dl_tensor *); } dl_exchange;
enum { DL_CPU = 1, DL_COMPLEX = 5 };

enum { INTEGER, REAL, ARRAY };
enum { NOTHING, SIGNED, UNSIGNED, DOUBLE, BOOLEAN };
enum { MOST_ARGUMENTS = 64, MOST_KEY = 320 };
/* `reader` gives a small number for a value's kind, or None. `is_sized` is for the values that `sizes` reads. */
typedef struct { i64 kind, is_exact, is_sized, least, most; double largest; object *name, *reader; } argument;
typedef struct {
    object *table, *miss, *scope, *ndarray, *integer, *floating, *shape;
    i64 alignment, compares, count;
    argument arguments[];
} plan;
typedef union { i64 integer; double real; void *pointer; } slot;
typedef struct { void (*run)(const slot *, slot *); i64 result, least_counts[]; } entry;

typedef struct {
    slot slots[MOST_ARGUMENTS];
    i64 counts[MOST_ARGUMENTS], key[2 * MOST_KEY], sized[MOST_KEY];
    int arrays, length, sized_length;
} reading;

static struct { object *tensor, *parameter, *requires_grad, *is_neg, *is_conj; dl_exchange *exchange; } torch;

static int is_a(object *value, object *type) { return value->type == type || PyType_IsSubtype(value->type, type); }

static int is_false(object *answer) {
    if (answer) Py_DecRef(answer);
    return answer == &_Py_FalseStruct;
}

static int note_kind(reading *call, const argument *wanted, object *value) {
    int overflow;
    object *kind = PyObject_Vectorcall(wanted->reader, &value, 1, 0);
    if (!kind) return 0;
    call->key[call->length++] = kind == &_Py_NoneStruct ? -1 : PyLong_AsLongLongAndOverflow(kind, &overflow);
    Py_DecRef(kind);
    return 1;
}

static int note_array(reading *call, const plan *plan, const argument *wanted, slot *to, object *value, i64 traits,
                      int rank, const i64 *shape) {
    if (call->length + call->sized_length + rank + MOST_ARGUMENTS + 3 > MOST_KEY) return 0;
    i64 count = 1, address = (i64)to->pointer;
    for (int axis = 0; axis < rank; axis++) count *= shape[axis];
    call->counts[call->arrays++] = count;
    traits |= (address & (plan->alignment - 1)) << 56;
    if (wanted->is_exact) traits |= (address & 63) << 48;
    if (wanted->is_exact || wanted->is_sized) traits |= (i64)rank << 40;
    call->key[call->length++] = traits;
    for (int axis = 0; wanted->is_exact && axis < rank; axis++) call->key[call->length++] = shape[axis];
    for (int axis = 0; wanted->is_sized && axis < rank; axis++) call->sized[call->sized_length++] = shape[axis];
    if (wanted->reader && !wanted->is_exact) {
        object *extents = PyObject_GetAttr(value, plan->shape);
        int is_noted = extents && note_kind(call, wanted, extents);
        Py_DecRef(extents);
        if (!is_noted) return 0;
    }
    return address || !count;
}

static int read_tensor(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    dl_tensor tensor;
    if (!is_false(PyObject_GetAttr(value, torch.requires_grad))
        || !is_false(PyObject_Vectorcall(torch.is_neg, &value, 1, 0))
        || torch.exchange->describe(value, &tensor) || tensor.device != DL_CPU || tensor.bits < 8
        || (tensor.code == DL_COMPLEX && !is_false(PyObject_Vectorcall(torch.is_conj, &value, 1, 0))))
        return 0;
    i64 order = C_ORDER | F_ORDER, c_step = 1, f_step = 1;
    for (int axis = 0, back = tensor.rank - 1; back >= 0; axis++, back--) {
        if (!tensor.strides) return 0;
        if (tensor.shape[back] != 1 && tensor.strides[back] != c_step) order &= ~C_ORDER;
        if (tensor.shape[axis] != 1 && tensor.strides[axis] != f_step) order &= ~F_ORDER;
        c_step *= tensor.shape[back];
        f_step *= tensor.shape[axis];
    }
    to->pointer = tensor.data + tensor.offset;
    if (!order || (__SIZE_TYPE__)to->pointer & (tensor.bits / 8 - 1)) return 0;
    return note_array(call, plan, wanted, to, value, order | tensor.code << 16 | (i64)tensor.bits << 24 | 1LL << 32,
                      tensor.rank, tensor.shape);
}

static int read_argument(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    if (wanted->kind == ARRAY) {
        if (value->type == torch.tensor || value->type == torch.parameter) return read_tensor(call, plan, wanted, to, value);
        if (!is_a(value, plan->ndarray)) return 0;
        numpy_array *array = (numpy_array *)value;
        char kind = array->dtype->kind;
        if (kind != 'f' && kind != 'i' && kind != 'u' && kind != 'b' && kind != 'c') return 0;
        i64 traits = (array->flags & (C_ORDER | F_ORDER | ALIGNED | WRITABLE)) | array->dtype->code << 16
                     | array->dtype->byte_order << 24;
        to->pointer = array->data;
        return note_array(call, plan, wanted, to, value, traits, array->rank, (const i64 *)array->shape);
    }
    int whole = value->type == &PyLong_Type || value->type == &PyBool_Type;
    if (wanted->kind == INTEGER) {
        int overflow;
        if (!whole && !is_a(value, plan->integer)) return 0;
        to->integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow || to->integer < wanted->least || to->integer > wanted->most) return 0;
        if (to->integer == -1 && PyErr_Occurred()) return 0;
    } else {
        if (value->type != &PyFloat_Type && !whole && !is_a(value, plan->floating) && !is_a(value, plan->integer)) return 0;
        to->real = PyFloat_AsDouble(value);
        if (to->real > wanted->largest || to->real < -wanted->largest) return 0;
        if (to->real == -1 && PyErr_Occurred()) return 0;
    }
    if (wanted->is_sized) call->sized[call->sized_length++] = to->integer;
    if (wanted->is_exact) call->key[call->length++] = to->integer;
    return wanted->is_exact || !wanted->reader || note_kind(call, wanted, value);
}

static object *by_keyword(object *name, object *const *values, object *names) {
    for (ssize at = 0, count = PyTuple_Size(names); at < count; at++) {
        object *given = PyTuple_GetItem(names, at);
        if (given == name || !PyUnicode_Compare(given, name)) return values[at];
    }
    return 0;
}

static object *key_of(reading *call, const plan *plan, object *const *values, ssize positional, object *names) {
    if (positional + (names ? PyTuple_Size(names) : 0) != plan->count) return 0;
    object *scope;
    int overflow;
    if (PyContextVar_Get(plan->scope, 0, &scope) || !scope) return 0;
    call->key[1] = PyLong_AsLongLongAndOverflow(scope, &overflow);
    Py_DecRef(scope);
    call->length = 2;
    call->arrays = call->sized_length = 0;
    for (ssize at = 0; at < plan->count; at++) {
        const argument *wanted = &plan->arguments[at];
        object *value = at < positional ? values[at] : by_keyword(wanted->name, values + positional, names);
        if (!value || !read_argument(call, plan, wanted, &call->slots[at], value)) return 0;
    }
    /* Which integers are equal, and which arrays are one: each gives the position of the first that is like it. */
    unsigned char *firsts = (unsigned char *)&call->key[call->length];
    for (ssize at = 0; at < plan->count; at += 8) call->key[call->length++] = 0;
    for (ssize at = 0; plan->compares && at < plan->count; at++) {
        i64 kind = plan->arguments[at].kind, value = call->slots[at].integer;
        ssize first = kind == REAL ? at : 0;
        while (plan->arguments[first].kind != kind || call->slots[first].integer != value) first++;
        firsts[at] = first;
    }
    call->key[0] = call->length * sizeof(i64); /* Where the values that `sizes` reads begin. */
    for (int at = 0; at < call->sized_length; at++) call->key[call->length++] = call->sized[at];
    return PyBytes_FromStringAndSize((char *)call->key, call->length * sizeof(i64));
}

static object *run(const entry *found, const reading *call) {
    /* Another thread may clear the table while the kernel runs, so nothing is read from it afterwards. */
    void (*kernel)(const slot *, slot *) = found->run;
    i64 kind = found->result;
    slot result;
    void *thread = PyEval_SaveThread();
    kernel(call->slots, &result);
    PyEval_RestoreThread(thread);
    switch (kind) {
    case SIGNED: return PyLong_FromLongLong(result.integer);
    case UNSIGNED: return PyLong_FromUnsignedLongLong(result.integer);
    case DOUBLE: return PyFloat_FromDouble(result.real);
    case BOOLEAN: return PyBool_FromLong(result.integer != 0);
    }
    Py_IncRef(&_Py_NoneStruct);
    return &_Py_NoneStruct;
}

/* Calls miss(key or None, args, kwargs or None). */
static object *missed(const plan *plan, object *key, object *const *values, ssize positional, object *names) {
    object *args = PyTuple_New(positional), *kwargs = names ? PyDict_New() : 0, *result = 0;
    int is_whole = args && (kwargs || !names);
    for (ssize at = 0; is_whole && at < positional; at++) Py_IncRef(values[at]), PyTuple_SetItem(args, at, values[at]);
    for (ssize at = 0; is_whole && names && at < PyTuple_Size(names); at++)
        is_whole = !PyDict_SetItem(kwargs, PyTuple_GetItem(names, at), values[positional + at]);
    object *given[] = {key ? key : &_Py_NoneStruct, args, kwargs ? kwargs : &_Py_NoneStruct};
    if (is_whole) result = PyObject_Vectorcall(plan->miss, given, 3, 0);
    Py_DecRef(args);
    Py_DecRef(kwargs);
    return result;
}

static object *launch(object *self, object *const *values, ssize positional, object *names) {
    const plan *plan = (void *)PyBytes_AsString(PyTuple_GetItem(self, 0));
    reading call;
    object *key = key_of(&call, plan, values, positional, names);
    object *stored = key ? PyDict_GetItem(plan->table, key) : 0;
    if (stored) {
        const entry *found = (void *)PyBytes_AsString(stored);
        int fits = 1;
        for (int at = 0; at < call.arrays; at++) fits &= call.counts[at] >= found->least_counts[at];
        if (fits) {
            Py_DecRef(key);
            return run(found, &call);
        }
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return 0; /* Ctrl-C, while a reader ran. */
    PyErr_Clear();
    object *result = missed(plan, key, values, positional, names);
    Py_DecRef(key);
    return result;
}

enum { FAST_CALL_WITH_KEYWORDS = 0x80 | 0x02 };
static method launch_method = {"launch", (void *)launch, FAST_CALL_WITH_KEYWORDS, 0};

/* `self` is a tuple: the plan as bytes, then every object that the plan points to. */
__attribute__((visibility("default")))
object *tunewell_gate(object *self) { return PyCFunction_NewEx(&launch_method, self, 0); }

__attribute__((visibility("default")))
void tunewell_know_tensors(object *tensor, object *parameter, object *requires_grad, object *is_neg, object *is_conj,
                           dl_exchange *exchange) {
    if (exchange->major != 1 || !exchange->describe) return;
    object *kept[] = {tensor, parameter, requires_grad, is_neg, is_conj};
    for (int at = 0; at < 5; at++) Py_IncRef(kept[at]);
    torch.requires_grad = requires_grad, torch.is_neg = is_neg, torch.is_conj = is_conj, torch.exchange = exchange;
    torch.tensor = tensor, torch.parameter = parameter;
}
