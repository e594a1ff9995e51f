/* Reading and making NumPy's arrays, through the buffer protocol. It follows tensors.c, since parameters are tensors
   in any call. The caller's reference keeps an array's memory in place, so each buffer is released at once. */

/* In the order in which __init__.py gives them. */
static struct {
    Object *array, *float64, *empty, *dtypes, *no_index;
} numpy;

static Verdict view_buffer(const Py_buffer *buffer, View *view) {
    /* The format of an array that is not aligned, or has another byte order, starts with a sign for that. */
    const char *format = buffer->format;
    view->is_complex = *format == 'Z', format += view->is_complex;
    view->is_integer = *format == 'i' || *format == 'l' || *format == 'q';
    if (!(view->is_integer || *format == 'd' || *format == 'f') || buffer->ndim > MOST_AXES) return CONVERTIBLE;
    view->data = buffer->buf, view->axes = buffer->ndim, view->width = (int)buffer->itemsize >> view->is_complex, view->is_sum = 0;
    for (int axis = 0; axis < view->axes; axis++) view->shape[axis] = buffer->shape[axis], view->stride[axis] = buffer->strides[axis];
    return USABLE;
}

static Verdict view_numpy_argument(Object *argument, View *view) {
    Object *type = type_of(argument);
    if (type == numpy.float64) return view_number(argument, view);
    if (type != numpy.array) return view_torch_argument(argument, view);
    Py_buffer buffer;
    if (PyObject_GetBuffer(argument, &buffer, PyBUF_RECORDS_RO)) return PyErr_Clear(), CONVERTIBLE;
    Verdict verdict = view_buffer(&buffer, view);
    return PyBuffer_Release(&buffer), verdict;
}

/* An array with the layout of `result`, whose `data` it sets. */
static Object *new_array(View *result) {
    Object *arguments[] = {shape_tuple(result), PyTuple_GetItem(numpy.dtypes, dtype_number(result))};
    Object *array = arguments[0] ? PyObject_Vectorcall(numpy.empty, arguments, 2, NULL) : NULL;
    Py_DecRef(arguments[0]);
    Py_buffer buffer;
    if (!array || PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)) return Py_DecRef(array), NULL;
    result->data = buffer.buf;
    return PyBuffer_Release(&buffer), array;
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
