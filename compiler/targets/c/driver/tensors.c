/* Reading and making torch's tensors: by libtorch's C entries, or else by DLPack and Python. It follows python.h. */
#include <sys/mman.h>

enum { DL_CPU = 1, DL_INT = 0, DL_FLOAT = 2, DL_COMPLEX = 5 };
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

/* torch_internals.py gives these two, in this order. */
static struct {
    Object *tensor, *parameter, *to_dlpack, *is_neg, *is_conj, *requires_grad, *is_grad_enabled;
    Object *saving_hooks, *transforms_active, *is_tracing, *dispatch_modes, *has_function_mode, *forward_ad, *level_name;
    Object *empty, *empty_keywords, *dtypes, *cpu, *thread_count;
} torch;
/* libtorch's own entries to some of those, without the Python calls that would be half the cost of a small launch.
   Either all are there or none. An at::Tensor is one pointer, and lies `tensor_offset` bytes into its Python object. */
static struct Libtorch {
    intptr_t tensor_offset;
    void *dense_class; /* The virtual table of an ordinary tensor: one that is not sparse, nested or wrapped. */
    intptr_t transforms_keys[2]; /* The dispatch keys that torch.func's transforms turn on. */
    _Bool (*is_key_on)(uint16_t);
    void **(*tracing_state)(void);
    _Bool (*is_neg)(void **), (*is_conj)(void **), (*requires_grad)(void *), (*is_grad_enabled)(void);
    int64_t (*dispatch_modes)(void);
    _Bool (*has_function_mode)(void);
    int32_t (*device_of)(void *, int32_t *), (*dtype_of)(void *, int32_t *), (*axes_of)(void *, int64_t *);
    int32_t (*shape_of)(void *, int64_t **), (*strides_of)(void *, int64_t **), (*data_of)(void *, char **);
    int32_t (*empty_strided)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **);
    int32_t (*release)(void *), (*cpu)(void), (*dtypes[6])(void);
    Object *(*wrap)(void *);
} libtorch;

#define CPP_TENSOR(tensor) ((void **)((char *)(tensor) + libtorch.tensor_offset))
#define ASK(name) (libtorch.name ? libtorch.name() != 0 : !is_nothing(call(torch.name, NULL)))
#define ASK_TENSOR(name, tensor) (libtorch.name ? libtorch.name(CPP_TENSOR(tensor)) : !is_nothing(call(torch.name, tensor)))

static int requires_grad(Object *tensor) {
    if (libtorch.requires_grad) return libtorch.requires_grad(*CPP_TENSOR(tensor));
    return !is_nothing(PyObject_GetAttr(tensor, torch.requires_grad));
}

static int transforms_active(void) {
    if (!libtorch.is_key_on) return !is_nothing(call(torch.transforms_active, NULL));
    return libtorch.is_key_on(libtorch.transforms_keys[0]) || libtorch.is_key_on(libtorch.transforms_keys[1]);
}

/* Whether a tracer, transform or mode needs to see each tensor operation. */
static int is_intercepted(void) {
    return ASK(dispatch_modes) || ASK(has_function_mode) || transforms_active() ||
           (libtorch.tracing_state ? *libtorch.tracing_state() != NULL : !is_nothing(call(torch.is_tracing, NULL))) ||
           PyLong_AsLongLong(PyDict_GetItemWithError(torch.forward_ad, torch.level_name)) >= 0;
}

static Verdict read_dltensor(const DLTensor *tensor, View *view) {
    if (tensor->device_type != DL_CPU || tensor->ndim > MOST_AXES) return FOREIGN;
    view->is_complex = tensor->code == DL_COMPLEX, view->is_integer = tensor->code == DL_INT;
    view->width = tensor->bits / 8 >> view->is_complex;
    if (tensor->code != DL_FLOAT && !view->is_complex && !view->is_integer) return CONVERTIBLE;
    if (view->width != 4 && view->width != 8) return CONVERTIBLE;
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

static Verdict read_cpp_tensor(void **tensor, View *view) {
    /* The same order as that of `libtorch.dtypes`. */
    static const uint8_t codes[] = {DL_FLOAT, DL_FLOAT, DL_COMPLEX, DL_COMPLEX, DL_INT, DL_INT}, bits[] = {32, 64, 64, 128, 32, 64};
    int32_t device, dtype, kind = 0;
    int64_t axes;
    if (*(void **)*tensor != libtorch.dense_class || libtorch.device_of(tensor, &device) || device != libtorch.cpu()) return FOREIGN;
    if (libtorch.dtype_of(tensor, &dtype) || libtorch.axes_of(tensor, &axes)) return FOREIGN;
    while (kind < 6 && libtorch.dtypes[kind]() != dtype) kind++;
    if (kind == 6) return CONVERTIBLE;
    DLTensor read = {.device_type = DL_CPU, .ndim = (int32_t)axes, .code = codes[kind], .bits = bits[kind]};
    if (libtorch.shape_of(tensor, &read.shape) || libtorch.strides_of(tensor, &read.strides)) return FOREIGN;
    return libtorch.data_of(tensor, &read.data) ? FOREIGN : read_dltensor(&read, view);
}

static Verdict view_tensor(Object *tensor, View *view) {
    if (libtorch.dense_class) return read_cpp_tensor(CPP_TENSOR(tensor), view);
    Object *capsule = call(torch.to_dlpack, tensor);
    if (!capsule) return PyErr_Clear(), FOREIGN;
    Verdict verdict = read_dltensor(PyCapsule_GetPointer(capsule, "dltensor"), view);
    Py_DecRef(capsule);
    return verdict;
}

static Verdict view_torch_argument(Object *argument, View *view) {
    Object *type = type_of(argument);
    if (type == &PyFloat_Type || type == &PyLong_Type) return view_number(argument, view);
    if (type != torch.tensor && type != torch.parameter) return CONVERTIBLE;
    /* torch negates and conjugates lazily, by a flag that DLPack does not carry. */
    if (ASK_TENSOR(is_neg, argument)) return CONVERTIBLE;
    Verdict verdict = view_tensor(argument, view);
    return verdict == USABLE && view->is_complex && ASK_TENSOR(is_conj, argument) ? CONVERTIBLE : verdict;
}

/* A tensor with the layout of `result`, whose `data` it sets. */
static Object *new_tensor(View *result) {
    int64_t strides[MOST_AXES];
    void *made;
    for (int axis = result->axes, next = 1; axis--; next = 0)
        strides[axis] = next ? 1 : strides[axis + 1] * (result->shape[axis + 1] ? result->shape[axis + 1] : 1);
    /* A large one is left to Python, which says so if memory runs out. */
    if (libtorch.wrap && size_of(result) < 1 << 18 &&
        !libtorch.empty_strided(result->axes, result->shape, strides, libtorch.dtypes[dtype_number(result)](), libtorch.cpu(), 0, &made)) {
        libtorch.data_of(made, &result->data);
        Object *tensor = libtorch.wrap(made);
        return libtorch.release(made), tensor;
    }
    Object *arguments[] = {shape_tuple(result), PyTuple_GetItem(torch.dtypes, dtype_number(result)), torch.cpu};
    Object *tensor = arguments[0] ? PyObject_Vectorcall(torch.empty, arguments, 1, torch.empty_keywords) : NULL;
    Py_DecRef(arguments[0]);
    View view = {0};
    if (tensor && view_tensor(tensor, &view) != USABLE) return Py_DecRef(tensor), owned(&_Py_FalseStruct);
    result->data = view.data;
#ifdef MADV_HUGEPAGE
    /* As NumPy does: writing to fresh memory is otherwise mostly page faults. */
    uintptr_t start = ((uintptr_t)view.data + 4095) & ~(uintptr_t)4095, bytes = size_of(result) * (result->width << result->is_complex);
    if (tensor && bytes >= 1 << 22) madvise((void *)start, bytes - 4096, MADV_HUGEPAGE);
#endif
    return tensor;
}

static void connect_to_torch(Object *objects, const struct Libtorch *entries) {
    unpack(objects, &torch, sizeof torch);
    libtorch = entries ? *entries : (struct Libtorch){0};
}
