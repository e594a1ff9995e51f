/* Reading and making torch's tensors, through DLPack's C exchange API. It follows python.h. */
#include <ATen/dlpack.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

/* A larger result comes from `torch.empty`, whose microsecond no longer counts, and which says so if memory runs out. */
enum { SMALL_BYTES = 16384, ALIGNMENT = 64 };

/* torch_internals.py gives these, in this order. */
static struct {
    Object *exchange_api, *libtorch, *tensor, *parameter, *is_neg, *is_conj, *requires_grad, *is_grad_enabled;
    Object *saving_hooks, *transforms_active, *is_tracing, *dispatch_modes, *has_function_mode, *forward_ad, *level_name;
    Object *empty, *empty_keywords, *dtypes, *cpu;
} torch;
static const DLPackExchangeAPI *exchange;

#define ASK(name, argument) (!is_nothing(call(torch.name, argument)))

/* Two flags that neither DLPack nor torch's stable C interface carries. Through Python they take a sixth of a small call,
   so libtorch is asked where that is possible. Either all of these are there or none. */
static struct Libtorch {
    intptr_t offset; /* Of the at::Tensor, which is one pointer, in its Python object. */
    _Bool (*is_neg)(void **), (*requires_grad)(void *);
} libtorch;

static void **cpp_tensor(Object *tensor) { return (void **)((char *)tensor + libtorch.offset); }

static int is_neg(Object *tensor) { return libtorch.offset ? libtorch.is_neg(cpp_tensor(tensor)) : ASK(is_neg, tensor); }

static int requires_grad(Object *tensor) {
    return libtorch.offset ? libtorch.requires_grad(*cpp_tensor(tensor)) : !is_nothing(PyObject_GetAttr(tensor, torch.requires_grad));
}

/* Whether a tracer, transform or mode needs to see each tensor operation. */
static int is_intercepted(void) {
    return ASK(dispatch_modes, NULL) || ASK(has_function_mode, NULL) || ASK(transforms_active, NULL) || ASK(is_tracing, NULL) ||
           PyLong_AsLongLong(PyDict_GetItemWithError(torch.forward_ad, torch.level_name)) >= 0;
}

static Verdict view_tensor(Object *object, View *view) {
    DLTensor tensor;
    /* This fails for a tensor with no strided memory of its own: one that is sparse, nested or wrapped. */
    if (exchange->dltensor_from_py_object_no_sync(object, &tensor)) return PyErr_Clear(), FOREIGN;
    if (tensor.device.device_type != kDLCPU || tensor.ndim > MOST_AXES) return FOREIGN;
    view->is_complex = tensor.dtype.code == kDLComplex, view->is_integer = tensor.dtype.code == kDLInt;
    view->width = tensor.dtype.bits / 8 >> view->is_complex;
    if (tensor.dtype.code != kDLFloat && !view->is_complex && !view->is_integer) return CONVERTIBLE;
    if (view->width != 4 && view->width != 8) return CONVERTIBLE;
    view->data = (char *)tensor.data + tensor.byte_offset, view->axes = tensor.ndim, view->is_sum = 0;
    for (int axis = 0; axis < view->axes; axis++)
        view->shape[axis] = tensor.shape[axis], view->stride[axis] = tensor.strides[axis] * (tensor.dtype.bits / 8);
    return tensor.data || !size_of(view) ? USABLE : FOREIGN;
}

static Verdict view_torch_argument(Object *argument, View *view) {
    Object *type = type_of(argument);
    if (type == python.float_type || type == python.int_type) return view_number(argument, view);
    if (type != torch.tensor && type != torch.parameter) return CONVERTIBLE;
    Verdict verdict = view_tensor(argument, view);
    if (verdict != USABLE) return verdict;
    /* torch negates and conjugates lazily, by flags that DLPack does not carry. */
    return is_neg(argument) || (view->is_complex && ASK(is_conj, argument)) ? CONVERTIBLE : USABLE;
}

static void free_tensor(DLManagedTensorVersioned *managed) { free(managed); }

/* One block of memory holds the description, the shape, the strides and the entries. torch frees it. */
static Object *new_small_tensor(View *result, int64_t bytes) {
    DLManagedTensorVersioned *managed = malloc(sizeof *managed + 2 * result->axes * sizeof(int64_t) + ALIGNMENT + bytes);
    if (!managed) return PyErr_NoMemory();
    int64_t *shape = (int64_t *)(managed + 1), *strides = shape + result->axes, stride = 1;
    for (int axis = result->axes; axis--; stride *= shape[axis]) shape[axis] = result->shape[axis], strides[axis] = stride;
    result->data = (char *)rounded_up((intptr_t)(strides + result->axes), ALIGNMENT);
    DLDataType dtype = {result->is_complex ? kDLComplex : kDLFloat, 8 * result->width << result->is_complex, 1};
    *managed = (DLManagedTensorVersioned){
        .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
        .deleter = free_tensor,
        .dl_tensor = {result->data, {kDLCPU, 0}, result->axes, dtype, shape, strides}};
    void *tensor;
    return exchange->managed_tensor_to_py_object_no_sync(managed, &tensor) ? NULL : tensor;
}

/* A tensor with the layout of `result`, whose `data` it sets. */
static Object *new_tensor(View *result) {
    double entries = 1;
    for (int axis = 0; axis < result->axes; axis++) entries *= result->shape[axis];
    double bytes = entries * (result->width << result->is_complex);
    if (bytes && bytes <= SMALL_BYTES) return new_small_tensor(result, (int64_t)bytes);
    Object *arguments[] = {shape_tuple(result), PyTuple_GetItem(torch.dtypes, dtype_number(result)), torch.cpu};
    Object *tensor = arguments[0] ? PyObject_Vectorcall(torch.empty, arguments, 1, torch.empty_keywords) : NULL;
    Py_DecRef(arguments[0]);
    View view = {0};
    if (tensor && view_tensor(tensor, &view) != USABLE) return Py_DecRef(tensor), owned(python.no);
    result->data = view.data;
#ifdef MADV_HUGEPAGE
    /* As NumPy does: writing to fresh memory is otherwise mostly page faults. */
    if (tensor && bytes >= 1 << 22) madvise((void *)rounded_up((intptr_t)view.data, 4096), (size_t)bytes - 4096, MADV_HUGEPAGE);
#endif
    return tensor;
}

/* Says whether torch speaks the version of DLPack that this was built for. */
static int connect_to_torch(Object *objects) {
    unpack(objects, &torch, sizeof torch);
    memcpy(&libtorch, PyBytes_AsString(torch.libtorch), sizeof libtorch);
    exchange = PyCapsule_GetPointer(torch.exchange_api, "dlpack_exchange_api");
    if (!exchange) return PyErr_Clear(), 0;
    return exchange->header.version.major == DLPACK_MAJOR_VERSION && exchange->dltensor_from_py_object_no_sync;
}
