/* `launch(plans, operands, *more)`: checks a call's operands, allocates its results and runs a kernel. */

/* This much work takes some microseconds: enough to pay for a thread. */
enum { WORK_PER_THREAD = 200000, WORK_TO_ASK_ABOUT = 25 * WORK_PER_THREAD };
/* What autograd is told of each operand. It is `Need` in __init__.py. */
enum { FIXED, VARYING, NUMBER };
/* The fields of Python's `LaunchPlan`. */
enum { ENCODED, ATTACH, ACCEPTS, RECOMPUTE, ALARMS, FLOAT32 };
/* When a float64 kernel takes float32 operands, and gives float32 results. It is `Float32` in __init__.py. */
enum { REFUSED, BESIDE_WIDER_NUMBERS, TAKEN };

static Parallel *openmp_parallel;
static Object *thread_count;

/* A kernel holds indices in its own floats. */
static int is_usable_table(const LaunchPlan *plan, const View *view) {
    return !view->is_integer && (plan->width == 8 || size_of(view) <= 1 << 24);
}

/* Whether the integers from `axis` on lie in the range where a float holds them all. */
static int are_small(const View *view, const char *data, int axis) {
    int64_t count = view->axes ? view->shape[axis] : 1, stride = view->axes ? view->stride[axis] : 0;
    uint64_t bits = 0;
    if (axis + 1 < view->axes) {
        for (int64_t k = 0; k < count; k++)
            if (!are_small(view, data + k * stride, axis + 1)) return 0;
    } else if (view->width == 8) {
        for (int64_t k = 0; k < count; k++) bits |= *(const uint64_t *)(data + k * stride) + (1 << 24);
    } else {
        for (int64_t k = 0; k < count; k++) bits |= *(const uint32_t *)(data + k * stride) + (1 << 24);
    }
    return bits < 1 << 25;
}

/* Whether a float is sure to hold an operand that has no floating dtype of its own. If not, Python decides. */
static int keeps_its_digits(const View *view) {
    if (is_number(view)) return (float)view->number == view->number || view->number != view->number;
    return !view->is_integer || are_small(view, view->data, 0);
}

static int all_keep_their_digits(const LaunchPlan *plan, const View *views) {
    for (int64_t k = 0; k < plan->operands; k++)
        if (!keeps_its_digits(views + k)) return 0;
    return 1;
}

static int fits_port(const LaunchPlan *plan, const Port *port, const View *view) {
    if (view->is_complex && !(port->flags & COMPLEX)) return 0;
    if (view->axes < port->rank || (port->flags & UNBATCHED && view->axes > port->rank)) return 0;
    if (port->flags & GATHERED && !is_usable_table(plan, view)) return 0;
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t size = view->shape[view->axes - port->rank + axis];
        if (port->flags & OPEN_ENDED ? size < port->shape[axis] : size != port->shape[axis]) return 0;
    }
    return 1;
}

/* The width of the floating inputs, which the results get; or 0 if the plan does not take these operands. Numbers and
   integers are computed with in that width if it holds them, or else in float64. A tensor has to settle the device. */
static int result_width(Object *entry, const LaunchPlan *plan, const View *views, int needs_device) {
    int has_number = 0, has_integer = 0, width = 0;
    for (int64_t k = 0; k < plan->operands; k++) {
        const View *view = views + k;
        if (is_number(view)) has_number = 1;
        else if (view->is_integer) has_integer = 1;
        else if (!(plan->ports[k].flags & ANY_WIDTH)) {
            if (view->width > plan->width || (width && view->width != width)) return 0;
            width = view->width;
        }
        if (!fits_port(plan, plan->ports + k, view)) return 0;
    }
    if (!width && has_number && !has_integer && needs_device) return 0;
    if (!width) return (has_number || has_integer) && plan->width != 8 ? 0 : (int)plan->width;
    if (width == 8) return 8;
    if (plan->width == 4) return all_keep_their_digits(plan, views) ? 4 : 0;
    int64_t rule = PyLong_AsLongLong(PyTuple_GetItem(entry, FLOAT32));
    return rule == TAKEN || (rule == BESIDE_WIDER_NUMBERS && !all_keep_their_digits(plan, views)) ? 4 : 0;
}

typedef struct {
    int axes, width; /* The width of the results' floats. */
    int64_t rows, shape[MOST_AXES];
} Batch;

static int broadcast(const LaunchPlan *plan, const View *views, Batch *batch) {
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
static void lay_out(const LaunchPlan *plan, const Port *port, const View *views, const Batch *batch, View *result) {
    const int64_t *leading = batch->shape, *trailing = port->shape;
    int own_axes = batch->axes;
    result->width = batch->width, result->is_complex = !!(port->flags & COMPLEX), result->is_integer = result->is_sum = 0;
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

static int64_t threads_for(double work) {
    if (work < 2 * WORK_PER_THREAD || !openmp_parallel) return 1;
    Object *answer = call(thread_count, NULL);
    if (!answer) return PyErr_Clear(), 1;
    int64_t threads = PyLong_AsLongLong(answer);
    Py_DecRef(answer);
    return threads * WORK_PER_THREAD <= work ? threads : (int64_t)(work / WORK_PER_THREAD);
}

/* Runs Python's signal handlers, and says whether one raised. `*context` is the interpreter, if it was let go. */
static int handler_raised(void *context) {
    void **interpreter = context;
    if (*interpreter) PyEval_RestoreThread(*interpreter);
    int raised = PyErr_CheckSignals() < 0;
    if (*interpreter) *interpreter = PyEval_SaveThread();
    return raised;
}

static Object *compute(const LaunchPlan *plan, View *views, const Batch *batch, Object *(*allocate)(View *), int *alarms) {
    Object *results = PyTuple_New(plan->results);
    for (int64_t k = plan->operands; results && k < plan->operands + plan->results; k++) {
        View *view = views + k;
        lay_out(plan, plan->ports + k, views, batch, view);
        Object *result = allocate(view);
        if (!result || result == python.no) return Py_DecRef(results), result;
        PyTuple_SetItem(results, k - plan->operands, result);
        if ((plan->ports[k].flags & SPARSE || !batch->rows) && size_of(view))
            memset(view->data, 0, size_of(view) * (view->width << view->is_complex));
    }
    if (!results || !batch->rows) return results;
    for (int64_t k = 0; k < plan->operands + plan->results; k++)
        plan_walk(views + k, views[k].axes - (int)plan->ports[k].rank, batch->shape, batch->axes);
    double work = (double)batch->rows * plan->cost;
    void *interpreter = NULL;
    Job job = {plan, batch->rows, threads_for(work), openmp_parallel, handler_raised, &interpreter};
    if (work >= WORK_PER_THREAD) interpreter = PyEval_SaveThread();
    Outcome outcome = run(&job, views);
    if (interpreter) PyEval_RestoreThread(interpreter);
    *alarms = job.alarms | ALWAYS;
    if (outcome == FINISHED) return results;
    Py_DecRef(results);
    /* It is the torch code that says which index is wrong. */
    return outcome == BAD_INDEX ? owned(python.no) : outcome == NO_MEMORY ? PyErr_NoMemory() : NULL;
}

static int needs_fallback(Object *entry, int alarms) {
    return alarms & PyLong_AsLongLong(PyTuple_GetItem(entry, ALARMS)) && PyTuple_GetItem(entry, RECOMPUTE) != python.none;
}

/* As `compute`, with the overflow fallback. */
static Object *compute_tensors(Object *entry, const LaunchPlan *plan, Object *const *operands, View *views, const Batch *batch) {
    int alarms = 0;
    Object *results = compute(plan, views, batch, new_tensor, &alarms);
    if (!results || results == python.no || !needs_fallback(entry, alarms)) return results;
    Object *arguments[] = {results, PyTuple_New(plan->operands)};
    for (int64_t k = 0; arguments[1] && k < plan->operands; k++) PyTuple_SetItem(arguments[1], k, owned(operands[k]));
    Object *done = arguments[1] ? PyObject_Vectorcall(PyTuple_GetItem(entry, RECOMPUTE), arguments, 2, NULL) : NULL;
    Py_DecRef(arguments[1]), Py_DecRef(done);
    return done ? results : (Py_DecRef(results), NULL);
}

/* `record(results, *operands)`. It takes the reference to the results. */
static Object *recorded(Object *record, Object *results, Object *const *operands, int64_t count) {
    Object *arguments[count + 1];
    arguments[0] = results, memcpy(arguments + 1, operands, count * sizeof(Object *));
    Object *answer = PyObject_Vectorcall(record, arguments, count + 1, NULL);
    Py_DecRef(results);
    /* An inference tensor cannot be saved. The operator has another way, or else raises the error again. */
    return !answer && PyErr_ExceptionMatches(python.runtime_error) ? PyErr_Clear(), owned(python.none) : answer;
}

static Object *give_tensors(Object *entry, const LaunchPlan *plan, Object *const *operands, View *views, const Batch *batch) {
    Object *attach = PyTuple_GetItem(entry, ATTACH), *accepts = PyTuple_GetItem(entry, ACCEPTS);
    int64_t count = plan->operands;
    if (accepts != python.none && (double)batch->rows * plan->cost >= WORK_TO_ASK_ABOUT) {
        /* This is Python code, so Ctrl-C can arrive in it. */
        Object *answer = PyObject_Vectorcall(accepts, operands, count, NULL);
        if (!answer) return NULL;
        if (is_nothing(answer)) return owned(python.no);
    }
    char needs[count + 1], needs_any = 0;
    if (attach != python.none && ASK(is_grad_enabled, NULL)) {
        for (int64_t k = 0; k < count; k++) {
            needs[k] = is_number(views + k) ? NUMBER : requires_grad(operands[k]) ? VARYING : FIXED;
            needs_any |= needs[k] == VARYING;
        }
    }
    if (!needs_any) return compute_tensors(entry, plan, operands, views, batch);
    /* A checkpoint repeats the call, perhaps under a mode that needs the operator, and both must save the same. */
    if (ASK(saving_hooks, python.no)) return owned(python.none);
    Object *bytes = PyBytes_FromStringAndSize(needs, count), *record = bytes ? PyObject_GetItem(attach, bytes) : NULL;
    Py_DecRef(bytes);
    if (!record) return NULL;
    Object *results = record == python.none ? owned(python.no) : compute_tensors(entry, plan, operands, views, batch);
    if (results && results != python.no) results = recorded(record, results, operands, count);
    return Py_DecRef(record), results;
}

static Object *give_arrays(Object *entry, const LaunchPlan *plan, Object *const *operands, View *views, const Batch *batch) {
    int alarms = 0;
    Object *results = compute(plan, views, batch, new_array, &alarms);
    if (!results || results == python.no) return results;
    /* The overflow fallback works on tensors. */
    if (needs_fallback(entry, alarms)) return Py_DecRef(results), owned(python.no);
    return with_scalars(results, views + plan->operands);
}

static Object *dispatch(Object *plans, Object *const *operands, int64_t count, View *views, int is_numpy) {
    for (int64_t k = 0; k < count; k++) {
        Verdict verdict = (is_numpy ? view_numpy_argument : view_torch_argument)(operands[k], views + k);
        if (verdict != USABLE) return owned(verdict == FOREIGN ? python.no : python.none);
    }
    for (intptr_t k = 0; k < PyTuple_Size(plans); k++) {
        Object *entry = PyTuple_GetItem(plans, k);
        const LaunchPlan *plan = (const LaunchPlan *)PyBytes_AsString(PyTuple_GetItem(entry, ENCODED));
        Batch batch;
        if ((batch.width = result_width(entry, plan, views, !is_numpy)) && broadcast(plan, views, &batch))
            return (is_numpy ? give_arrays : give_tensors)(entry, plan, operands, views, &batch);
    }
    return owned(python.none);
}

static Object *launch(Object *plans, Object *const *operands, intptr_t count, int is_numpy) {
    if (!PyTuple_Size(plans)) return owned(python.none);
    const LaunchPlan *first = (const LaunchPlan *)PyBytes_AsString(PyTuple_GetItem(PyTuple_GetItem(plans, 0), ENCODED));
    if (count != first->operands) return owned(python.none);
    View few[24], *views = count + first->results <= 24 ? few : malloc((count + first->results) * sizeof(View));
    if (!views) return PyErr_NoMemory();
    Object *answer = dispatch(plans, operands, count, views, is_numpy);
    if (views != few) free(views);
    return answer;
}

static Object *launch_tensors(Object *self, Object *const *arguments, intptr_t count) {
    intptr_t in_tuple = PyTuple_Size(arguments[1]), all = in_tuple + count - 2;
    Object *operands[all + 1];
    for (intptr_t k = 0; k < all; k++) operands[k] = k < in_tuple ? PyTuple_GetItem(arguments[1], k) : arguments[2 + k - in_tuple];
    return launch(arguments[0], operands, all, 0);
}

static Object *launch_eagerly(Object *self, Object *const *arguments, intptr_t count) {
    return is_intercepted() ? owned(python.none) : launch_tensors(self, arguments, count);
}
