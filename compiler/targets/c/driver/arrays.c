/* Reading and making NumPy's arrays. It follows tensors.c, since parameters are tensors in any call. */

/* The first fields of an array and of its dtype, after Python's own. They are public, and the same in NumPy 1 and 2. */
typedef struct {
    char *data;
    int axes;
    intptr_t *shape, *strides;
    Object *base, *dtype;
    int flags;
} ArrayFields;
typedef struct {
    Object *scalar_type;
    char kind, code, byte_order;
} DtypeFields;
enum { NPY_ARRAY_ALIGNED = 0x100 };
#define OTHER_BYTE_ORDER (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<')

/* In the order in which __init__.py gives them. */
static struct {
    Object *array, *float64, *empty, *dtypes, *no_index, *header_bytes;
} numpy;
static intptr_t header_bytes;

static void *fields_of(Object *object) { return (char *)object + header_bytes; }

static Verdict view_numpy_argument(Object *argument, View *view) {
    Object *type = type_of(argument);
    if (type == numpy.float64) return view_number(argument, view);
    if (type != numpy.array) return view_torch_argument(argument, view);
    const ArrayFields *array = fields_of(argument);
    const DtypeFields *dtype = fields_of(array->dtype);
    if (array->axes > MOST_AXES || !(array->flags & NPY_ARRAY_ALIGNED) || dtype->byte_order == OTHER_BYTE_ORDER) return CONVERTIBLE;
    switch (dtype->code) {
    case 'd': case 'D': case 'q': view->width = 8; break;
    case 'f': case 'F': case 'i': view->width = 4; break;
    case 'l': view->width = sizeof(long); break;
    default: return CONVERTIBLE;
    }
    view->is_complex = dtype->kind == 'c', view->is_integer = dtype->kind == 'i', view->is_sum = 0;
    view->data = array->data, view->axes = array->axes;
    for (int axis = 0; axis < array->axes; axis++) view->shape[axis] = array->shape[axis], view->stride[axis] = array->strides[axis];
    return USABLE;
}

/* An array with the layout of `result`, whose `data` it sets. */
static Object *new_array(View *result) {
    Object *arguments[] = {shape_tuple(result), PyTuple_GetItem(numpy.dtypes, dtype_number(result))};
    Object *array = arguments[0] ? PyObject_Vectorcall(numpy.empty, arguments, 2, NULL) : NULL;
    Py_DecRef(arguments[0]);
    if (array) result->data = ((ArrayFields *)fields_of(array))->data;
    return array;
}

/* Arrays with no axes become scalars, as the results of NumPy's own functions do. It takes the reference. */
static Object *with_scalars(Object *results, const View *views) {
    for (intptr_t k = PyTuple_Size(results); k--;) {
        if (views[k].axes) continue;
        Object *scalar = PyObject_GetItem(PyTuple_GetItem(results, k), numpy.no_index);
        if (!scalar) return Py_DecRef(results), NULL;
        PyTuple_SetItem(results, k, scalar);
    }
    return results;
}

static void connect_to_numpy(Object *objects) {
    unpack(objects, &numpy, sizeof numpy);
    header_bytes = PyLong_AsLongLong(numpy.header_bytes);
}
