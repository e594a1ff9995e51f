/* The usual call of a module, or of its NumPy function. In Python it would cost more than a small kernel. It follows binding.c. */

/* The fields of Python's `Shortcut`. */
enum { RUNNER, HELD, ARRANGE, FORWARD };
/* The inputs are listed on the stack. */
enum { MOST_INPUTS = 4096 };
enum { KINDS_OF_HOOK = 4 };
/* torch_internals.py gives these, in this order. */
static struct {
    Object *forward_name, *compiled_call_name, *own_hooks[KINDS_OF_HOOK], *global_hooks[KINDS_OF_HOOK];
} modules;

/* The module's result; or NULL with no error set, if no kernel takes these inputs as they are. */
static Object *by_shortcut(Object *shortcut, Object *module, Object *const *inputs, intptr_t count, int is_numpy) {
    Object *find_held = PyTuple_GetItem(shortcut, HELD), *arrange = PyTuple_GetItem(shortcut, ARRANGE);
    Object *held = find_held == python.none ? NULL : call(find_held, module);
    if (!held && find_held != python.none) return NULL;
    intptr_t all = count + (held ? PyTuple_Size(held) : 0);
    Object *operands[all + 1], *plans = PyObject_GetAttr(PyTuple_GetItem(shortcut, RUNNER), python.plans_name);
    for (intptr_t k = 0; k < all; k++) operands[k] = k < count ? inputs[k] : PyTuple_GetItem(held, k - count);
    Object *results = plans ? launch(plans, operands, all, is_numpy) : NULL, *result = NULL;
    if (results && results != python.none && results != python.no)
        result = arrange == python.none ? owned(PyTuple_GetItem(results, 0)) : call(arrange, results);
    return Py_DecRef(results), Py_DecRef(plans), Py_DecRef(held), result;
}

/* `call_on_arrays(shortcut, module, otherwise, *inputs, **named)` */
static Object *call_on_arrays(Object *self, Object *const *arguments, intptr_t count, Object *names) {
    Object *result = names || count > MOST_INPUTS ? NULL : by_shortcut(arguments[0], arguments[1], arguments + 3, count - 3, 1);
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(arguments[2], arguments + 3, count - 3, names);
}

static int is_empty_dict(Object *object) {
    intptr_t size = object ? PyDict_Size(object) : 1;
    return size < 0 ? PyErr_Clear(), 0 : !size;
}

/* Whether all that torch would do for a call of the module is to call the `forward` that was generated for it. */
static int only_calls(Object *module, Object *forward) {
    Object *own = PyObject_GenericGetDict(module, NULL), *present = own ? PyObject_GetAttr(type_of(module), modules.forward_name) : NULL;
    if (!present) return Py_DecRef(own), PyErr_Clear(), 0;
    int only = present == forward && !PyDict_GetItemWithError(own, modules.forward_name) &&
               !PyDict_GetItemWithError(own, modules.compiled_call_name);
    for (int k = 0; k < KINDS_OF_HOOK; k++)
        only &= is_empty_dict(PyDict_GetItemWithError(own, modules.own_hooks[k])) && is_empty_dict(modules.global_hooks[k]);
    return Py_DecRef(present), Py_DecRef(own), only;
}

/* `call_module(shortcut, module, inputs)` gives the module's result, or None if torch has to make the call. */
static Object *call_module(Object *self, Object *const *arguments, intptr_t three) {
    Object *shortcut = arguments[0], *module = arguments[1];
    intptr_t count = PyTuple_Size(arguments[2]);
    if (count > MOST_INPUTS || !only_calls(module, PyTuple_GetItem(shortcut, FORWARD)) || is_intercepted()) return owned(python.none);
    Object *inputs[count + 1];
    for (intptr_t k = 0; k < count; k++) inputs[k] = PyTuple_GetItem(arguments[2], k);
    Object *result = by_shortcut(shortcut, module, inputs, count, 0);
    return result || PyErr_Occurred() ? result : owned(python.none);
}

/* Gives the functions of Python's `Driver`, or None if it cannot work with this torch. */
Object *symnet_connect(void *(*address_of)(const char *), Object *python_objects, Object *torch_objects, Object *numpy_objects,
                       Object *module_objects, Parallel *parallel, Object *count_threads) {
    static PyMethodDef methods[] = {
        {"launch", launch_tensors, METH_FASTCALL},
        {"launch_eagerly", launch_eagerly, METH_FASTCALL},
        {"call_module", call_module, METH_FASTCALL},
        {"call_on_arrays", call_on_arrays, METH_FASTCALL | METH_KEYWORDS}};
    enum { COUNT = sizeof methods / sizeof *methods };
    connect_to_python(address_of, python_objects);
    if (!connect_to_torch(torch_objects)) return owned(python.none);
    unpack(numpy_objects, &numpy, sizeof numpy);
    unpack(module_objects, &modules, sizeof modules);
    openmp_parallel = parallel, thread_count = owned(count_threads);
    Object *functions = PyTuple_New(COUNT);
    for (int k = 0; functions && k < COUNT; k++) PyTuple_SetItem(functions, k, PyCFunction_NewEx(methods + k, NULL, NULL));
    return functions;
}
