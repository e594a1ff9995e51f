/* The part of CPython's stable ABI that the driver uses. It is declared here, so that no headers need be installed. */
typedef struct Object Object;
typedef struct {
    const char *name;
    void *function;
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_KEYWORDS = 2, METH_FASTCALL = 0x80, Py_tp_call = 50 };
extern Object _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct, PyFloat_Type, PyLong_Type;
Object *PyBytes_FromStringAndSize(const char *, intptr_t), *PyCFunction_NewEx(PyMethodDef *, Object *, Object *);
Object *PyErr_NoMemory(void), *PyLong_FromLongLong(long long);
Object *PyObject_GetAttr(Object *, Object *), *PyObject_GetItem(Object *, Object *), *PyObject_Type(Object *);
Object *PyErr_Occurred(void), *PyObject_Vectorcall(Object *, Object *const *, size_t, Object *);
Object *PyTuple_GetItem(Object *, intptr_t), *PyTuple_New(intptr_t);
Object *PyDict_GetItemWithError(Object *, Object *), *PyObject_GenericGetDict(Object *, void *);
char *PyBytes_AsString(Object *);
double PyFloat_AsDouble(Object *);
int PyErr_CheckSignals(void), PyObject_Not(Object *), PyTuple_SetItem(Object *, intptr_t, Object *);
intptr_t PyDict_Size(Object *), PyTuple_Size(Object *);
long long PyLong_AsLongLong(Object *);
void *PyCapsule_GetPointer(Object *, const char *), *PyEval_SaveThread(void);
void *PyInterpreterState_Get(void), *PyType_GetSlot(Object *, int);
void Py_DecRef(Object *), Py_IncRef(Object *), PyErr_Clear(void), PyEval_RestoreThread(void *);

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
    int nothing = answer == &_Py_FalseStruct || answer == &_Py_NoneStruct || PyObject_Not(answer) > 0;
    Py_DecRef(answer);
    return nothing;
}

/* Fills a struct of objects from a tuple, which is kept for good. */
static void unpack(Object *tuple, void *fields, size_t bytes) {
    Py_IncRef(tuple);
    for (size_t k = 0; k < bytes / sizeof(Object *); k++) ((Object **)fields)[k] = PyTuple_GetItem(tuple, k);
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
