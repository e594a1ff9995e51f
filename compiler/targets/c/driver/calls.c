/* A module's usual call with no Python frame, which would be half the cost of a small one. It follows binding.c. */

/* The fields of Python's `Shortcut`. */
enum { RUNNER, HELD, ARRANGE };
/* The inputs are listed on the stack. */
enum { MOST_INPUTS = 4096 };
static Object *plans_name;

/* The module's result; or NULL with no error set, if no kernel takes these inputs as they are. */
static Object *by_shortcut(Object *shortcut, Object *module, Object *const *inputs, intptr_t count, int is_numpy) {
    Object *find_held = PyTuple_GetItem(shortcut, HELD), *arrange = PyTuple_GetItem(shortcut, ARRANGE);
    Object *held = find_held == &_Py_NoneStruct ? PyTuple_New(0) : call(find_held, module);
    if (!held) return NULL;
    intptr_t all = count + PyTuple_Size(held);
    Object *operands[all + 1], *plans = PyObject_GetAttr(PyTuple_GetItem(shortcut, RUNNER), plans_name);
    for (intptr_t k = 0; k < all; k++) operands[k] = k < count ? inputs[k] : PyTuple_GetItem(held, k - count);
    Object *results = plans ? launch(plans, operands, all, is_numpy) : NULL, *result = NULL;
    if (results && results != &_Py_NoneStruct && results != &_Py_FalseStruct)
        result = arrange == &_Py_NoneStruct ? owned(PyTuple_GetItem(results, 0)) : call(arrange, results);
    return Py_DecRef(results), Py_DecRef(plans), Py_DecRef(held), result;
}

/* `call_on_arrays(shortcut, module, otherwise, *inputs, **named)` */
static Object *call_on_arrays(Object *self, Object *const *arguments, intptr_t count, Object *names) {
    Object *result = names || count > MOST_INPUTS ? NULL : by_shortcut(arguments[0], arguments[1], arguments + 3, count - 3, 1);
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(arguments[2], arguments + 3, count - 3, names);
}

/* Gives the functions of Python's `Driver`. */
Object *symnet_connect(Object *torch_objects, const struct Libtorch *entries, Object *numpy_objects, Object *name_of_plans,
                       Parallel *parallel, int64_t process) {
    static PyMethodDef methods[] = {
        {"launch", launch_tensors, METH_FASTCALL},
        {"call_on_arrays", call_on_arrays, METH_FASTCALL | METH_KEYWORDS}};
    connect_to_torch(torch_objects, entries);
    connect_to_numpy(numpy_objects);
    plans_name = owned(name_of_plans);
    openmp_parallel = parallel, first_process = process;
    Object *functions = PyTuple_New(2);
    for (int k = 0; functions && k < 2; k++) PyTuple_SetItem(functions, k, PyCFunction_NewEx(methods + k, NULL, NULL));
    return functions;
}
