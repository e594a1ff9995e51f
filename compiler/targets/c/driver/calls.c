/* A call on NumPy's arrays with no Python frame, which would be half the cost of a small one. It follows binding.c. */

/* The fields of Python's `Shortcut`. */
enum { RUNNER, HELD, ARRANGE };
/* The inputs are listed on the stack. */
enum { MOST_INPUTS = 4096 };

/* The module's result; or NULL with no error set, if no kernel takes these inputs as they are. */
static Object *by_shortcut(Object *shortcut, Object *module, Object *const *inputs, intptr_t count) {
    Object *find_held = PyTuple_GetItem(shortcut, HELD), *arrange = PyTuple_GetItem(shortcut, ARRANGE);
    Object *held = find_held == python.none ? PyTuple_New(0) : call(find_held, module);
    if (!held) return NULL;
    intptr_t all = count + PyTuple_Size(held);
    Object *operands[all + 1], *plans = PyObject_GetAttr(PyTuple_GetItem(shortcut, RUNNER), python.plans_name);
    for (intptr_t k = 0; k < all; k++) operands[k] = k < count ? inputs[k] : PyTuple_GetItem(held, k - count);
    Object *results = plans ? launch(plans, operands, all, 1) : NULL, *result = NULL;
    if (results && results != python.none && results != python.no)
        result = arrange == python.none ? owned(PyTuple_GetItem(results, 0)) : call(arrange, results);
    return Py_DecRef(results), Py_DecRef(plans), Py_DecRef(held), result;
}

/* `call_on_arrays(shortcut, module, otherwise, *inputs, **named)` */
static Object *call_on_arrays(Object *self, Object *const *arguments, intptr_t count, Object *names) {
    Object *result = names || count > MOST_INPUTS ? NULL : by_shortcut(arguments[0], arguments[1], arguments + 3, count - 3);
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(arguments[2], arguments + 3, count - 3, names);
}

/* Gives the functions of Python's `Driver`, or None if it cannot work with this torch. */
Object *symnet_connect(void *(*address_of)(const char *), Object *python_objects, Object *torch_objects, Object *numpy_objects,
                       Parallel *parallel, Object *count_threads) {
    static PyMethodDef methods[] = {
        {"launch", launch_tensors, METH_FASTCALL},
        {"launch_eagerly", launch_eagerly, METH_FASTCALL},
        {"call_on_arrays", call_on_arrays, METH_FASTCALL | METH_KEYWORDS}};
    enum { COUNT = sizeof methods / sizeof *methods };
    connect_to_python(address_of, python_objects);
    if (!connect_to_torch(torch_objects)) return owned(python.none);
    unpack(numpy_objects, &numpy, sizeof numpy);
    openmp_parallel = parallel, thread_count = owned(count_threads);
    Object *functions = PyTuple_New(COUNT);
    for (int k = 0; functions && k < COUNT; k++) PyTuple_SetItem(functions, k, PyCFunction_NewEx(methods + k, NULL, NULL));
    return functions;
}
