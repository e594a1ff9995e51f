// The autograd node of gradients.py, without torch.autograd.Function: `record(backward, saved, constant, results, operands)`.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <variant>

namespace {
using namespace torch::autograd;

[[noreturn]] void throw_python_error() {
    python_error error;
    error.persist();
    throw std::move(error);
}

struct NativeKernelBackward : Node {
    // A tensor that is checked for changes, one that only lends its shape, or a number.
    std::vector<std::variant<SavedVariable, at::Tensor, double>> operands;
    PyObject *backward = nullptr;

    std::string name() const override { return "NativeKernelBackward"; }

    ~NativeKernelBackward() override {
        if (!Py_IsInitialized()) return;
        pybind11::gil_scoped_acquire gil;
        Py_XDECREF(backward);
    }

    void release_variables() override {
        std::lock_guard<std::mutex> lock(mutex_);
        for (auto &operand : operands)
            if (auto *saved = std::get_if<SavedVariable>(&operand)) saved->reset_data();
    }

    variable_list apply(variable_list &&seeds) override {
        std::lock_guard<std::mutex> lock(mutex_);
        pybind11::gil_scoped_acquire gil;
        py::tuple given(operands.size()), seeded(seeds.size());
        for (size_t k = 0; k < operands.size(); k++) {
            auto *saved = std::get_if<SavedVariable>(&operands[k]);
            auto *tensor = std::get_if<at::Tensor>(&operands[k]);
            PyTuple_SET_ITEM(given.ptr(), k, saved    ? THPVariable_Wrap(saved->unpack())
                                             : tensor ? THPVariable_Wrap(*tensor)
                                                      : PyFloat_FromDouble(std::get<double>(operands[k])));
        }
        for (size_t k = 0; k < seeds.size(); k++) PyTuple_SET_ITEM(seeded.ptr(), k, THPVariable_Wrap(seeds[k]));
        PyObject *arguments[] = {given.ptr(), seeded.ptr()};
        auto answer = py::reinterpret_steal<py::object>(PyObject_Vectorcall(backward, arguments, 2, nullptr));
        if (!answer) throw_python_error();
        variable_list gradients(operands.size());
        // The first is the None that the Python node needs.
        for (size_t k = 0; k < operands.size(); k++)
            if (PyObject *item = PyTuple_GET_ITEM(answer.ptr(), k + 1); item != Py_None) gradients[k] = THPVariable_Unpack(item);
        return gradients;
    }
};

// torch holds nodes by one kind of pointer or another, by its version.
template <class Pointer> Pointer new_node() {
    if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>)
        return Pointer(new NativeKernelBackward, [](auto *node) { deleteNode(node); });
    else return c10::make_intrusive<std::conditional_t<true, NativeKernelBackward, Pointer>>();
}

PyObject *record(PyObject *, PyObject *const *arguments, Py_ssize_t) {
    HANDLE_TH_ERRORS
    const char *is_saved = PyBytes_AS_STRING(arguments[1]), *is_constant = PyBytes_AS_STRING(arguments[2]);
    PyObject *results = arguments[3], *operands = arguments[4];
    auto pointer = new_node<decltype(Edge::function)>();
    auto &node = static_cast<NativeKernelBackward &>(*pointer);
    node.backward = Py_NewRef(arguments[0]);
    edge_list edges(PyTuple_GET_SIZE(operands));
    node.operands.reserve(edges.size());
    for (size_t k = 0; k < edges.size(); k++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, k);
        if (!THPVariable_CheckExact(operand)) {
            node.operands.emplace_back(PyFloat_AsDouble(operand));
            continue;
        }
        const at::Tensor &tensor = THPVariable_Unpack(operand);
        edges[k] = impl::gradient_edge(tensor);
        if (is_saved[k]) node.operands.emplace_back(std::in_place_type<SavedVariable>, tensor, false);
        else node.operands.emplace_back(std::in_place_type<at::Tensor>, tensor.variable_data());
    }
    node.set_next_edges(std::move(edges));
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(results); k++) {
        const at::Tensor &result = THPVariable_Unpack(PyTuple_GET_ITEM(results, k));
        if (is_constant[k]) node.add_input_metadata(Node::undefined_input());
        else impl::set_gradient_edge(result, {pointer, node.add_input_metadata(result)});
    }
    return Py_NewRef(results);
    END_HANDLE_TH_ERRORS
}
}  // namespace

extern "C" PyObject *symnet_recorder() {
    static PyMethodDef method = {"record", (PyCFunction)(void (*)())record, METH_FASTCALL, nullptr};
    return PyCFunction_New(&method, nullptr);
}
