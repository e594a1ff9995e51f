/* `launch(plans, *tensors)`: checks a call's tensors, allocates its results and runs a kernel. It follows loop.c.

   Only CPython's stable ABI and DLPack's structs are used. They are declared here, so no headers need be installed. */
#include <unistd.h>

typedef struct Object Object;
typedef struct {
    const char *name;
    Object *(*function)(Object *, Object *const *, intptr_t);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_FASTCALL = 0x80 };
extern Object _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
Object *PyBytes_FromStringAndSize(const char *, intptr_t), *PyCFunction_NewEx(PyMethodDef *, Object *, Object *);
Object *PyDict_GetItem(Object *, Object *), *PyErr_NoMemory(void), *PyLong_FromLongLong(long long);
Object *PyObject_GetAttr(Object *, Object *), *PyObject_Type(Object *), *PyErr_Occurred(void);
Object *PyObject_Vectorcall(Object *, Object *const *, size_t, Object *);
Object *PyTuple_GetItem(Object *, intptr_t), *PyTuple_New(intptr_t);
char *PyBytes_AsString(Object *);
double PyFloat_AsDouble(Object *);
int PyObject_Not(Object *), PyTuple_SetItem(Object *, intptr_t, Object *);
intptr_t PyTuple_Size(Object *);
long long PyLong_AsLongLong(Object *);
void *PyCapsule_GetPointer(Object *, const char *), *PyEval_SaveThread(void);
void Py_DecRef(Object *), Py_IncRef(Object *), PyErr_Clear(void), PyEval_RestoreThread(void *);

enum { DL_CPU = 1, DL_FLOAT = 2, DL_COMPLEX = 5 };
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
typedef struct {
    uint32_t major, minor;
    void *previous, *allocator, *managed_from_object, *managed_to_object;
    int (*from_object)(Object *, DLTensor *);
} DLPackExchangeAPI;

/* Work is rows times the plan's cost. This much takes some microseconds: enough to pay for a thread. */
enum { WORK_PER_THREAD = 200000, WORK_TO_ASK_ABOUT = 25 * WORK_PER_THREAD };

/* In the order in which driver.py gives them. */
static struct {
    Object *tensor, *parameter, *to_dlpack, *exchange_api, *float_type, *int_type;
    Object *is_neg, *is_conj, *requires_grad, *is_grad_enabled, *saving_hooks;
    Object *interceptors, *forward_ad, *level_name, *empty_like, *empty, *empty_keywords, *dtypes, *cpu, *thread_count;
} torch;
static int (*borrow_dltensor)(Object *, DLTensor *);
static Parallel *openmp_parallel;
static int64_t first_process;

static Object *owned(Object *object) { return Py_IncRef(object), object; }

/* Whether a call gave None, False or 0. It takes the reference; an error counts as something. */
static int is_nothing(Object *answer) {
    if (!answer) return PyErr_Clear(), 0;
    int nothing = answer == &_Py_FalseStruct || answer == &_Py_NoneStruct || PyObject_Not(answer) > 0;
    Py_DecRef(answer);
    return nothing;
}

static Object *call(Object *function, Object *argument) {
    return PyObject_Vectorcall(function, &argument, argument != NULL, NULL);
}

/* Whether a tracer, transform or mode needs to see each tensor operation. */
static int is_intercepted(void) {
    for (intptr_t k = PyTuple_Size(torch.interceptors); k--;)
        if (!is_nothing(call(PyTuple_GetItem(torch.interceptors, k), NULL))) return 1;
    return PyLong_AsLongLong(PyDict_GetItem(torch.forward_ad, torch.level_name)) >= 0;
}

typedef enum { USABLE, CONVERTIBLE, FOREIGN } Verdict;

static Verdict read_dltensor(const DLTensor *tensor, View *view) {
    if (tensor->device_type != DL_CPU || tensor->ndim > MOST_AXES) return FOREIGN;
    view->is_complex = tensor->code == DL_COMPLEX;
    view->width = tensor->bits / 8 >> view->is_complex;
    if ((tensor->code != DL_FLOAT && !view->is_complex) || (view->width != 4 && view->width != 8)) return CONVERTIBLE;
    view->data = tensor->data + tensor->byte_offset;
    view->axes = tensor->ndim;
    view->is_sum = 0;
    int64_t size = 1;
    for (int axis = view->axes; axis--; size *= view->shape[axis]) {
        view->shape[axis] = tensor->shape[axis];
        view->stride[axis] = (tensor->strides ? tensor->strides[axis] : size) * (tensor->bits / 8);
    }
    return tensor->data || !size ? USABLE : FOREIGN;
}

static Verdict view_tensor(Object *tensor, View *view) {
    DLTensor borrowed;
    if (borrow_dltensor) return borrow_dltensor(tensor, &borrowed) ? PyErr_Clear(), FOREIGN : read_dltensor(&borrowed, view);
    Object *capsule = call(torch.to_dlpack, tensor);
    if (!capsule) return PyErr_Clear(), FOREIGN;
    Verdict verdict = read_dltensor(PyCapsule_GetPointer(capsule, "dltensor"), view);
    Py_DecRef(capsule);
    return verdict;
}

static int is_number(const View *view) { return view->data == (const char *)&view->number; }

static Verdict view_number(Object *number, View *view) {
    *view = (View){.data = (char *)&view->number, .number = PyFloat_AsDouble(number), .width = 8};
    return PyErr_Occurred() ? PyErr_Clear(), CONVERTIBLE : USABLE;
}

static Verdict view_argument(Object *argument, View *view) {
    Object *type = PyObject_Type(argument);
    Py_DecRef(type);
    if (type == torch.float_type || type == torch.int_type) return view_number(argument, view);
    if (type != torch.tensor && type != torch.parameter) return CONVERTIBLE;
    /* torch negates and conjugates lazily, by a flag that DLPack does not carry. */
    if (!is_nothing(call(torch.is_neg, argument))) return CONVERTIBLE;
    Verdict verdict = view_tensor(argument, view);
    return verdict == USABLE && view->is_complex && !is_nothing(call(torch.is_conj, argument)) ? CONVERTIBLE : verdict;
}

/* A plain number takes the dtype and device of the other inputs, so it needs a tensor among them. */
static int fits(const Plan *plan, const View *views) {
    int has_number = 0, has_tensor = 0;
    for (int64_t k = 0; k < plan->operands; k++) {
        const Port *port = plan->ports + k;
        const View *view = views + k;
        has_number |= is_number(view);
        if (!is_number(view) && !(port->flags & ANY_WIDTH)) {
            if (view->width != plan->width) return 0;
            has_tensor = 1;
        }
        if (view->is_complex && !(port->flags & COMPLEX)) return 0;
        if (view->axes < port->rank || (port->flags & UNBATCHED && view->axes > port->rank)) return 0;
        for (int axis = 0; axis < port->rank; axis++) {
            int64_t size = view->shape[view->axes - port->rank + axis];
            if (port->flags & OPEN_ENDED ? size < port->shape[axis] : size != port->shape[axis]) return 0;
        }
    }
    return has_tensor || !has_number;
}

typedef struct {
    int axes;
    int64_t rows, shape[MOST_AXES];
} Batch;

static int broadcast(const Plan *plan, const View *views, Batch *batch) {
    batch->axes = 0;
    for (int64_t k = 0; k < plan->operands; k++)
        if (views[k].axes - plan->ports[k].rank > batch->axes) batch->axes = views[k].axes - (int)plan->ports[k].rank;
    if (batch->axes > MOST_AXES - MOST_TRAILING_AXES) return 0;
    batch->rows = 1;
    for (int back = 1; back <= batch->axes; back++) {
        int64_t size = 1;
        for (int64_t k = 0; k < plan->operands; k++) {
            int64_t axis = views[k].axes - plan->ports[k].rank - back;
            if (axis < 0 || views[k].shape[axis] == 1) continue;
            if (size != 1 && size != views[k].shape[axis]) return 0;
            size = views[k].shape[axis];
        }
        batch->shape[batch->axes - back] = size;
        if (__builtin_mul_overflow(batch->rows, size, &batch->rows)) return 0;
    }
    return 1;
}

/* Lays a result out densely. The gradient of an operand with a single row is summed; autograd sums the others. */
static void lay_out(const Plan *plan, const Port *port, const View *views, const Batch *batch, View *result) {
    const int64_t *leading = batch->shape, *trailing = port->shape;
    int own_axes = batch->axes;
    result->width = (int)plan->width, result->is_complex = !!(port->flags & COMPLEX), result->is_sum = 0;
    if (port->gradient_of >= 0) {
        const View *operand = views + port->gradient_of;
        int operand_axes = operand->axes - (int)port->rank;
        result->width = operand->width, result->is_complex = operand->is_complex, result->is_sum = 1;
        for (int axis = 0; axis < operand_axes; axis++) result->is_sum &= operand->shape[axis] == 1;
        if (result->is_sum) leading = operand->shape, own_axes = operand_axes;
        trailing = operand->shape + operand_axes;
    }
    result->axes = own_axes + (int)port->rank;
    int64_t stride = result->width << result->is_complex;
    for (int axis = result->axes; axis--; stride *= result->shape[axis]) {
        result->shape[axis] = axis < own_axes ? leading[axis] : trailing[axis - own_axes];
        result->stride[axis] = stride;
    }
}

static int is_alike(const View *a, const View *b) {
    if (a->axes != b->axes || a->width != b->width || a->is_complex != b->is_complex) return 0;
    for (int axis = 0; axis < a->axes; axis++)
        if (a->shape[axis] != b->shape[axis] || a->stride[axis] != b->stride[axis]) return 0;
    return 1;
}

/* `empty_like` has the fewest arguments to parse, so it is used if `operand` has the result's layout. */
static Object *allocate(const View *result, Object *operand, const View *view) {
    if (operand && is_alike(result, view) && !is_number(view)) return call(torch.empty_like, operand);
    Object *shape = PyTuple_New(result->axes);
    if (!shape) return NULL;
    for (int axis = 0; axis < result->axes; axis++) PyTuple_SetItem(shape, axis, PyLong_FromLongLong(result->shape[axis]));
    Object *arguments[] = {shape, PyTuple_GetItem(torch.dtypes, 2 * result->is_complex + (result->width == 8)), torch.cpu};
    Object *tensor = PyObject_Vectorcall(torch.empty, arguments, 1, torch.empty_keywords);
    Py_DecRef(shape);
    return tensor;
}

static void clear(const View *result) {
    int64_t bytes = result->width << result->is_complex;
    for (int axis = 0; axis < result->axes; axis++) bytes *= result->shape[axis];
    if (bytes) memset(result->data, 0, bytes);
}

static int64_t threads_for(int64_t work) {
    /* OpenMP's threads do not survive a fork, and a child that waited for them would hang. */
    if (work < 2 * WORK_PER_THREAD || !openmp_parallel || getpid() != first_process) return 1;
    Object *answer = call(torch.thread_count, NULL);
    if (!answer) return PyErr_Clear(), 1;
    int64_t threads = PyLong_AsLongLong(answer);
    Py_DecRef(answer);
    return least(threads, work / WORK_PER_THREAD);
}

static Object *compute(const Plan *plan, Object *const *operands, View *views, const Batch *batch) {
    Object *results = PyTuple_New(plan->results);
    for (int64_t k = plan->operands; results && k < plan->operands + plan->results; k++) {
        View made;
        lay_out(plan, plan->ports + k, views, batch, views + k);
        int64_t model = plan->ports[k].gradient_of >= 0 ? plan->ports[k].gradient_of : 0;
        Object *tensor = allocate(views + k, plan->operands ? operands[model] : NULL, views + model);
        if (!tensor) return Py_DecRef(results), NULL;
        PyTuple_SetItem(results, k - plan->operands, tensor);
        if (view_tensor(tensor, &made) != USABLE) return Py_DecRef(results), owned(&_Py_FalseStruct);
        views[k].data = made.data;
        if (plan->ports[k].flags & SPARSE || !batch->rows) clear(views + k);
    }
    if (!results || !batch->rows) return results;
    for (int64_t k = 0; k < plan->operands + plan->results; k++)
        plan_walk(views + k, views[k].axes - (int)plan->ports[k].rank, batch->shape, batch->axes);
    int64_t work = batch->rows * plan->cost, threads = threads_for(work);
    void *interpreter = work >= WORK_PER_THREAD ? PyEval_SaveThread() : NULL;
    int finished = run(plan, views, batch->rows, openmp_parallel, threads);
    if (interpreter) PyEval_RestoreThread(interpreter);
    return finished ? results : (Py_DecRef(results), PyErr_NoMemory());
}

/* Gives `attach(needs, results, operands)`, and takes the reference to `results`. */
static Object *attached(Object *attach, const char *needs, Object *results, Object *const *operands, int64_t count) {
    Object *arguments[] = {PyBytes_FromStringAndSize(needs, count), results, PyTuple_New(count)}, *answer = NULL;
    if (arguments[0] && arguments[2]) {
        for (int64_t k = 0; k < count; k++) PyTuple_SetItem(arguments[2], k, owned(operands[k]));
        answer = PyObject_Vectorcall(attach, arguments, 3, NULL);
    }
    for (int k = 0; k < 3; k++) Py_DecRef(arguments[k]);
    return answer;
}

static Object *follow(Object *entry, const Plan *plan, Object *const *operands, View *views, const Batch *batch) {
    Object *attach = PyTuple_GetItem(entry, 1), *accepts = PyTuple_GetItem(entry, 2);
    int64_t count = plan->operands;
    if (accepts != &_Py_NoneStruct && (double)batch->rows * plan->cost >= WORK_TO_ASK_ABOUT) {
        /* This is Python code, so Ctrl-C can arrive in it. */
        Object *answer = PyObject_Vectorcall(accepts, operands, count, NULL);
        if (!answer) return NULL;
        if (is_nothing(answer)) return owned(&_Py_FalseStruct);
    }
    char needs[count + 1], needs_any = 0, has_number = 0;
    if (attach != &_Py_NoneStruct && !is_nothing(call(torch.is_grad_enabled, NULL))) {
        for (int64_t k = 0; k < count; k++) {
            has_number |= is_number(views + k);
            needs[k] = !is_number(views + k) && !is_nothing(PyObject_GetAttr(operands[k], torch.requires_grad));
            needs_any |= needs[k];
        }
    }
    /* A checkpoint repeats the call, perhaps under a mode that needs the torch code, and both must save the same. */
    if (needs_any && !is_nothing(call(torch.saving_hooks, &_Py_FalseStruct))) return owned(&_Py_FalseStruct);
    /* Autograd saves only tensors. */
    if (needs_any && has_number) return owned(&_Py_NoneStruct);
    Object *results = compute(plan, operands, views, batch);
    if (!needs_any || !results || results == &_Py_FalseStruct) return results;
    return attached(attach, needs, results, operands, count);
}

static Object *dispatch(Object *plans, Object *const *operands, int64_t count, View *views) {
    for (int64_t k = 0; k < count; k++) {
        Verdict verdict = view_argument(operands[k], views + k);
        if (verdict != USABLE) return owned(verdict == FOREIGN ? &_Py_FalseStruct : &_Py_NoneStruct);
    }
    for (intptr_t k = 0; k < PyTuple_Size(plans); k++) {
        Object *entry = PyTuple_GetItem(plans, k);
        const Plan *plan = (const Plan *)PyBytes_AsString(PyTuple_GetItem(entry, 0));
        Batch batch;
        if (plan->operands == count && fits(plan, views) && broadcast(plan, views, &batch))
            return follow(entry, plan, operands, views, &batch);
    }
    return owned(&_Py_NoneStruct);
}

static Object *launch(Object *self, Object *const *arguments, intptr_t count) {
    if (is_intercepted()) return owned(&_Py_FalseStruct);
    if (!PyTuple_Size(arguments[0])) return owned(&_Py_NoneStruct);
    const Plan *first = (const Plan *)PyBytes_AsString(PyTuple_GetItem(PyTuple_GetItem(arguments[0], 0), 0));
    View few[16], *views = count + first->results <= 16 ? few : malloc((count + first->results) * sizeof(View));
    if (!views) return PyErr_NoMemory();
    Object *answer = dispatch(arguments[0], arguments + 1, count - 1, views);
    if (views != few) free(views);
    return answer;
}

Object *connect_to_torch(Object *objects, Parallel *parallel, int64_t process) {
    static PyMethodDef method = {"launch", launch, METH_FASTCALL, NULL};
    Py_IncRef(objects);
    for (size_t k = 0; k < sizeof torch / sizeof(Object *); k++) ((Object **)&torch)[k] = PyTuple_GetItem(objects, k);
    const DLPackExchangeAPI *api = PyCapsule_GetPointer(torch.exchange_api, "dlpack_exchange_api");
    if (!api) PyErr_Clear();
    borrow_dltensor = api && api->major == 1 ? api->from_object : NULL;
    openmp_parallel = parallel;
    first_process = process;
    return PyCFunction_NewEx(&method, NULL, NULL);
}
