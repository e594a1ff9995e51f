/* The functions of CPython's stable ABI that the driver uses. They are declared here and looked up by name when it is
   loaded, so that neither Python's headers nor its import library need be installed. */
typedef struct Object Object;
typedef struct {
    const char *name;
    void *function;
    int flags;
    const char *doc;
} PyMethodDef;
typedef struct {
    void *buf;
    Object *obj;
    intptr_t len, itemsize;
    int readonly, ndim;
    char *format;
    intptr_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
enum { METH_KEYWORDS = 2, METH_FASTCALL = 0x80, PyBUF_RECORDS_RO = 0x1C, PyBUF_SIMPLE = 0 };

#define PYTHON_FUNCTIONS(X) \
    X(void, PyBuffer_Release, Py_buffer *) \
    X(char *, PyBytes_AsString, Object *) \
    X(Object *, PyBytes_FromStringAndSize, const char *, intptr_t) \
    X(Object *, PyCFunction_NewEx, PyMethodDef *, Object *, Object *) \
    X(void *, PyCapsule_GetPointer, Object *, const char *) \
    X(Object *, PyDict_GetItemWithError, Object *, Object *) \
    X(intptr_t, PyDict_Size, Object *) \
    X(int, PyErr_CheckSignals, void) \
    X(void, PyErr_Clear, void) \
    X(int, PyErr_ExceptionMatches, Object *) \
    X(Object *, PyErr_NoMemory, void) \
    X(Object *, PyErr_Occurred, void) \
    X(void, PyEval_RestoreThread, void *) \
    X(void *, PyEval_SaveThread, void) \
    X(double, PyFloat_AsDouble, Object *) \
    X(long long, PyLong_AsLongLong, Object *) \
    X(Object *, PyLong_FromLongLong, long long) \
    X(Object *, PyObject_GenericGetDict, Object *, void *) \
    X(Object *, PyObject_GetAttr, Object *, Object *) \
    X(int, PyObject_GetBuffer, Object *, Py_buffer *, int) \
    X(Object *, PyObject_GetItem, Object *, Object *) \
    X(int, PyObject_Not, Object *) \
    X(Object *, PyObject_Type, Object *) \
    X(Object *, PyObject_Vectorcall, Object *, Object *const *, size_t, Object *) \
    X(Object *, PyTuple_GetItem, Object *, intptr_t) \
    X(Object *, PyTuple_New, intptr_t) \
    X(int, PyTuple_SetItem, Object *, intptr_t, Object *) \
    X(intptr_t, PyTuple_Size, Object *) \
    X(void, Py_DecRef, Object *) \
    X(void, Py_IncRef, Object *)
#define DECLARE(Result, name, ...) static Result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)

/* In the order in which __init__.py gives them. */
static struct {
    Object *none, *no, *yes, *zero, *runtime_error, *float_type, *int_type, *plans_name;
} python;

static Object *owned(Object *object) { return Py_IncRef(object), object; }

static Object *type_of(Object *object) {
    Object *type = PyObject_Type(object);
    return Py_DecRef(type), type;
}

static Object *call(Object *function, Object *argument) {
    return PyObject_Vectorcall(function, &argument, argument != NULL, NULL);
}

/* Whether a call gave None, False or 0. It takes the reference; an error counts as something. */
static int is_nothing(Object *answer) {
    if (!answer) return PyErr_Clear(), 0;
    int nothing = answer == python.no || answer == python.none || answer == python.zero ||
                  (answer != python.yes && PyObject_Not(answer) > 0);
    Py_DecRef(answer);
    return nothing;
}

/* Fills a struct of objects from a tuple, which is kept for good. */
static void unpack(Object *tuple, void *fields, size_t bytes) {
    Py_IncRef(tuple);
    for (size_t k = 0; k < bytes / sizeof(Object *); k++) ((Object **)fields)[k] = PyTuple_GetItem(tuple, k);
}

static void connect_to_python(void *(*address_of)(const char *), Object *objects) {
#define LOOK_UP(Result, name, ...) name = (Result (*)(__VA_ARGS__))address_of(#name);
    PYTHON_FUNCTIONS(LOOK_UP)
    unpack(objects, &python, sizeof python);
}

static Object *shape_tuple(const View *view) {
    Object *shape = PyTuple_New(view->axes);
    for (int axis = 0; shape && axis < view->axes; axis++) PyTuple_SetItem(shape, axis, PyLong_FromLongLong(view->shape[axis]));
    return shape;
}

/* CONVERTIBLE may be usable once Python has converted it. FOREIGN is for torch alone. */
typedef enum { USABLE, CONVERTIBLE, FOREIGN } Verdict;

static Verdict view_number(Object *number, View *view) {
    view->data = (char *)&view->number, view->number = PyFloat_AsDouble(number), view->width = 8;
    view->is_complex = view->is_integer = view->axes = view->is_sum = 0;
    return view->number == -1 && PyErr_Occurred() ? PyErr_Clear(), CONVERTIBLE : USABLE;
}

/* Its place in a tuple of float32, float64, complex64 and complex128. */
static int dtype_number(const View *view) { return 2 * view->is_complex + (view->width == 8); }
