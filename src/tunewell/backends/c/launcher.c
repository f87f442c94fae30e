/* The warm call of every C and Fortran kernel.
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

typedef struct { double real, imaginary; } complex_number;
typedef struct {
    char *data;
    object *owner;
    ssize bytes, itemsize;
    int is_read_only, rank;
    const char *format;
    ssize *shape, *strides, *suboffsets;
    void *internal;
} buffer;
enum { AS_BYTES = 0, WITH_FORMAT_AND_STRIDES = 0x1c };

extern object PyLong_Type, PyFloat_Type, PyComplex_Type, PyBool_Type, _Py_NoneStruct, _Py_FalseStruct, *PyExc_Exception;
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
complex_number PyComplex_AsCComplex(object *);
object *PyComplex_FromDoubles(double, double);
int PyObject_GetBuffer(object *, buffer *, int), PyBuffer_IsContiguous(const buffer *, char);
void PyBuffer_Release(buffer *);
int PyType_IsSubtype(object *, object *), PyContextVar_Get(object *, object *, object **);
int PyUnicode_Compare(object *, object *);
void PyErr_Clear(void), Py_IncRef(object *), Py_DecRef(object *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
void *PyInterpreterState_Get(void), *PyInterpreterState_ThreadHead(void *), *PyThreadState_Next(void *);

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

enum { INTEGER, REAL, ARRAY, COMPLEX, RECORD };
enum { NOTHING, SIGNED, UNSIGNED, DOUBLE, BOOLEAN, TWO_DOUBLES };
enum { TENSOR = 1, BUFFER, NULL_POINTER }; /* Where an array comes from, if not from NumPy. */
enum { MOST_ARGUMENTS = 64, MOST_KEY = 320, MOST_SLOTS = MOST_ARGUMENTS + 512 };
enum { RECENT_BITS = 4, LONGEST_RECENT_KEY = 45, MOST_RECENT_ARRAYS = 16, FEW_ELEMENTS = 1024 };
/* `reader` gives a small number for a value's kind, or None. `is_sized` is for the values that sizes depend on.
 * `rank` is of an array whose shape the kernel is told. */
typedef struct { i64 kind, is_exact, is_sized, rank, least, most; double largest; object *name, *reader; } argument;
typedef union { i64 integer; double real; void *pointer; } slot;
typedef struct { void (*run)(const slot *, slot *); i64 result, least_counts[]; } entry;
/* A copy of a short key and its entry, which spares a call the table. Python zeroes them when the table changes. */
typedef struct { i64 length, key[LONGEST_RECENT_KEY], entry[2 + MOST_RECENT_ARRAYS]; } recent;
typedef struct {
    object *table, *miss, *scope, *real_kind, *ndarray, *integer, *floating, *complex, *record;
    recent *recents;
    i64 alignment, compares, count;
    argument arguments[];
} plan;

/* Each argument has one slot. What does not fit in it follows the last, as `Binder.values` lays it out.
 * `buffers` are held until the kernel has run, so that no other thread can resize them. */
typedef struct {
    slot slots[MOST_SLOTS];
    i64 counts[MOST_ARGUMENTS], key[2 * MOST_KEY], sized[MOST_KEY];
    buffer buffers[MOST_ARGUMENTS];
    int used_slots, arrays, length, sized_length, held;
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

static int note_kind_of_shape(reading *call, const argument *wanted, int rank, const i64 *shape) {
    object *extents = PyTuple_New(rank), *extent = extents;
    for (int axis = 0; extent && axis < rank; axis++)
        if ((extent = PyLong_FromLongLong(shape[axis]))) PyTuple_SetItem(extents, axis, extent);
    int is_noted = extent && note_kind(call, wanted, extents);
    Py_DecRef(extents);
    return is_noted;
}

/* The next `count` slots after those of the arguments, or null if there are too few. */
static slot *further_slots(reading *call, ssize count) {
    if (call->used_slots + count > MOST_SLOTS) return 0;
    call->used_slots += count;
    return call->slots + call->used_slots - count;
}

static int note_array(reading *call, const plan *plan, const argument *wanted, slot *to, i64 traits, int rank,
                      const i64 *shape) {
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
    if (wanted->rank) {
        slot *told = rank == wanted->rank ? further_slots(call, rank) : 0;
        if (!told) return 0;
        for (int axis = 0; axis < rank; axis++) told[axis].integer = shape[axis];
    }
    if (wanted->reader && !wanted->is_exact && !note_kind_of_shape(call, wanted, rank, shape)) return 0;
    return address || !count;
}

static int read_null(reading *call, const argument *wanted, slot *to) {
    to->pointer = 0;
    call->counts[call->arrays++] = 0;
    call->key[call->length++] = (i64)NULL_POINTER << 32;
    return further_slots(call, wanted->rank) != 0;
}

static int read_buffer(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    buffer *view = &call->buffers[call->held];
    if (PyObject_GetBuffer(value, view, WITH_FORMAT_AND_STRIDES)) return 0;
    call->held++;
    i64 order = PyBuffer_IsContiguous(view, 'C') * C_ORDER | PyBuffer_IsContiguous(view, 'F') * F_ORDER;
    if (!order || (view->rank && !view->shape)) return 0;
    unsigned long long format = 0xcbf29ce484222325ULL; /* FNV-1a, since the format of a struct has any length. */
    for (const char *letter = view->format; letter && *letter; letter++) format = (format ^ *letter) * 0x100000001b3ULL;
    to->pointer = view->data;
    i64 traits = order | (view->is_read_only ? 0 : WRITABLE) | (to->integer & 15) << 16 | (i64)BUFFER << 32;
    if (!note_array(call, plan, wanted, to, traits, view->rank, (const i64 *)view->shape)) return 0;
    call->key[call->length++] = format ^ view->itemsize << 32;
    call->key[call->length++] = (i64)value->type; /* A NumPy scalar has a buffer too, but is no array. */
    return 1;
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
    return note_array(call, plan, wanted, to, order | tensor.code << 16 | (i64)tensor.bits << 24 | (i64)TENSOR << 32,
                      tensor.rank, tensor.shape);
}

static int read_array(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    if (value->type == torch.tensor || value->type == torch.parameter) return read_tensor(call, plan, wanted, to, value);
    if (value == &_Py_NoneStruct) return read_null(call, wanted, to);
    numpy_array *array = (numpy_array *)value;
    char kind = is_a(value, plan->ndarray) ? array->dtype->kind : 0;
    if (kind != 'f' && kind != 'i' && kind != 'u' && kind != 'b' && kind != 'c')
        return read_buffer(call, plan, wanted, to, value);
    i64 traits = (array->flags & (C_ORDER | F_ORDER | ALIGNED | WRITABLE)) | array->dtype->code << 16
                 | array->dtype->byte_order << 24;
    to->pointer = array->data;
    return note_array(call, plan, wanted, to, traits, array->rank, (const i64 *)array->shape);
}

/* The reader tells its dtype, and the kinds of its fields. */
static int read_record(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    buffer view;
    if (!is_a(value, plan->record) || !note_kind(call, wanted, value) || PyObject_GetBuffer(value, &view, AS_BYTES)) return 0;
    slot *copy = further_slots(call, (view.bytes + 7) / 8);
    if (copy) __builtin_memcpy(copy, view.data, view.bytes);
    PyBuffer_Release(&view);
    to->integer = 0;
    return copy != 0;
}

static int is_real(const plan *plan, object *value) {
    return value->type == &PyFloat_Type || value->type == &PyLong_Type || value->type == &PyBool_Type
           || is_a(value, plan->floating) || is_a(value, plan->integer);
}

static int read_argument(reading *call, const plan *plan, const argument *wanted, slot *to, object *value) {
    if (wanted->kind == ARRAY) return read_array(call, plan, wanted, to, value);
    if (wanted->kind == RECORD) return read_record(call, plan, wanted, to, value);
    int is_real_kind = 0; /* The commonest reader is worked out here, since to call it would take a tenth of the time. */
    if (wanted->kind == INTEGER) {
        int overflow;
        if (value->type != &PyLong_Type && value->type != &PyBool_Type && !is_a(value, plan->integer)) return 0;
        to->integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow || to->integer < wanted->least || to->integer > wanted->most) return 0;
        if (to->integer == -1 && PyErr_Occurred()) return 0;
    } else {
        int is_complex = wanted->kind == COMPLEX && (value->type == &PyComplex_Type || is_a(value, plan->complex));
        if (!is_complex && !is_real(plan, value)) return 0;
        complex_number number = is_complex ? PyComplex_AsCComplex(value) : (complex_number){PyFloat_AsDouble(value), 0};
        if (number.real == -1 && PyErr_Occurred()) return 0;
        if (__builtin_fabs(number.real) > wanted->largest || __builtin_fabs(number.imaginary) > wanted->largest) return 0;
        to->real = number.real;
        is_real_kind = wanted->reader == plan->real_kind && !wanted->is_exact;
        if (is_real_kind) call->key[call->length++] = number.imaginary ? -1 : number.real == 1 ? 1 : -(number.real != 0);
        if (wanted->kind == COMPLEX) {
            slot *parts = further_slots(call, 2);
            if (!parts) return 0;
            parts[0].real = number.real, parts[1].real = number.imaginary;
            if (wanted->is_exact || wanted->is_sized) call->key[call->length++] = is_complex ? parts[1].integer : -1;
        }
    }
    if (wanted->is_sized) call->sized[call->sized_length++] = to->integer;
    if (wanted->is_exact) call->key[call->length++] = to->integer;
    return wanted->is_exact || is_real_kind || !wanted->reader || note_kind(call, wanted, value);
}

static object *by_keyword(object *name, object *const *values, object *names) {
    for (ssize at = 0, count = PyTuple_Size(names); at < count; at++) {
        object *given = PyTuple_GetItem(names, at);
        if (given == name || !PyUnicode_Compare(given, name)) return values[at];
    }
    return 0;
}

static int read_key(reading *call, const plan *plan, object *const *values, ssize positional, object *names) {
    if (positional + (names ? PyTuple_Size(names) : 0) != plan->count) return 0;
    object *scope;
    int overflow;
    if (PyContextVar_Get(plan->scope, 0, &scope) || !scope) return 0;
    call->key[1] = PyLong_AsLongLongAndOverflow(scope, &overflow);
    Py_DecRef(scope);
    call->length = 2;
    call->used_slots = plan->count;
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
        ssize first = kind == INTEGER || kind == ARRAY ? 0 : at;
        while (plan->arguments[first].kind != kind || call->slots[first].integer != value) first++;
        firsts[at] = first;
    }
    call->key[0] = call->length * sizeof(i64); /* Where the values that sizes depend on begin. */
    for (int at = 0; at < call->sized_length; at++) call->key[call->length++] = call->sized[at];
    return 1;
}

static recent *recent_for(const plan *plan, const reading *call) {
    unsigned long long mixed = 0;
    for (int at = 0; at < call->length; at++) mixed = mixed * 31 + call->key[at];
    return &plan->recents[mixed * 0x9e3779b97f4a7c15ULL >> (64 - RECENT_BITS)];
}

static int holds(const recent *recent, const reading *call) {
    if (recent->length != call->length) return 0;
    i64 difference = 0;
    for (int at = 0; at < call->length; at++) difference |= recent->key[at] ^ call->key[at];
    return !difference;
}

/* The entry for the call, or null. If the table had to be asked, `key` is set too. */
static const entry *find(const plan *plan, const reading *call, object **key) {
    recent *recent = recent_for(plan, call);
    if (holds(recent, call)) return (const entry *)recent->entry;
    *key = PyBytes_FromStringAndSize((const char *)call->key, call->length * sizeof(i64));
    object *stored = *key ? PyDict_GetItem(plan->table, *key) : 0;
    const entry *found = stored ? (void *)PyBytes_AsString(stored) : 0;
    if (found && call->length <= LONGEST_RECENT_KEY && call->arrays <= MOST_RECENT_ARRAYS) {
        recent->length = call->length;
        __builtin_memcpy(recent->key, call->key, call->length * sizeof(i64));
        __builtin_memcpy(recent->entry, found, (2 + call->arrays) * sizeof(i64));
    }
    return found;
}

/* To release the GIL and take it back would be a third of a small call, and helps only another thread. */
static int keeps_gil(const reading *call) {
    i64 elements = 0;
    for (int at = 0; at < call->arrays; at++) elements += call->counts[at];
    return elements && elements <= FEW_ELEMENTS
           && !PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get()));
}

static object *run(const entry *found, const reading *call) {
    /* Another thread may clear the table while the kernel runs, so nothing is read from it afterwards. */
    void (*kernel)(const slot *, slot *) = found->run;
    i64 kind = found->result;
    slot result[2];
    void *thread = keeps_gil(call) ? 0 : PyEval_SaveThread();
    kernel(call->slots, result);
    if (thread) PyEval_RestoreThread(thread);
    switch (kind) {
    case SIGNED: return PyLong_FromLongLong(result->integer);
    case UNSIGNED: return PyLong_FromUnsignedLongLong(result->integer);
    case DOUBLE: return PyFloat_FromDouble(result->real);
    case BOOLEAN: return PyBool_FromLong(result->integer != 0);
    case TWO_DOUBLES: return PyComplex_FromDoubles(result[0].real, result[1].real);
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

static void release(reading *call) {
    while (call->held) PyBuffer_Release(&call->buffers[--call->held]);
}

static object *launch(object *self, object *const *values, ssize positional, object *names) {
    const plan *plan = (void *)PyBytes_AsString(PyTuple_GetItem(self, 0));
    reading call;
    call.held = 0;
    object *key = 0;
    const entry *found = read_key(&call, plan, values, positional, names) ? find(plan, &call, &key) : 0;
    if (found) {
        int fits = 1;
        for (int at = 0; at < call.arrays; at++) fits &= call.counts[at] >= found->least_counts[at];
        if (fits) {
            if (key) Py_DecRef(key);
            object *result = run(found, &call);
            release(&call);
            return result;
        }
    }
    release(&call);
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
