// Remembers Python state and compares it later, at a few nanoseconds an item and without running any code of the user's.
#include <cstring>

#include "binding.h"

namespace trainer {
namespace {

// Whether two values are one object, or equal and immutable. `value_types` are the classes whose `==` may decide that.
bool same(PyObject* a, PyObject* b, PyObject* value_types) {
  if (a == b) return true;
  if (!a || !b || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    const double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;  // NaN is itself, and the two zeros differ.
  }
  if (PyTuple_Check(a)) {
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i)
      if (!same(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i), value_types)) return false;
    return true;
  }
  if (PyMethod_Check(a))
    return PyMethod_GET_SELF(a) == PyMethod_GET_SELF(b) && PyMethod_GET_FUNCTION(a) == PyMethod_GET_FUNCTION(b);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value_types); ++i) {
    if (PyTuple_GET_ITEM(value_types, i) != reinterpret_cast<PyObject*>(Py_TYPE(a))) continue;
    const int is_equal = PyObject_RichCompareBool(a, b, Py_EQ);
    if (is_equal < 0) PyErr_Clear();
    return is_equal > 0;
  }
  return false;
}

// A result whose computation raised, such as an empty slot's, is null.
nb::object or_null(PyObject* result) {
  if (!result) PyErr_Clear();
  return nb::steal(result);
}

nb::object instance_dict(nb::handle object) {
  if (Py_TYPE(object.ptr())->tp_dictoffset == 0) return nb::object();
  return or_null(PyObject_GenericGetDict(object.ptr(), nullptr));
}

// A word of the interpreter's memory. While it stays the same, a check is known to hold without being made.
struct Shortcut {
  const void* address = nullptr;
  std::uintptr_t word = 0;

  Shortcut() = default;
  explicit Shortcut(const void* at) : address(at), word(read()) {}

  std::uintptr_t read() const {
    std::uintptr_t value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }
  bool holds() const { return address && read() == word; }
};

// Up to Python 3.11, every change to a dict gives it a new version.
Shortcut dict_shortcut([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000 && SIZEOF_VOID_P == 8
  return Shortcut(&reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
#else
  return {};
#endif
}

// The check holds the attribute's value, so no other object can get its address.
Shortcut attribute_shortcut(nb::handle descriptor, PyObject* object) {
  auto is = [descriptor](PyTypeObject& type, const char* name) {
    return descriptor.is(nb::handle(reinterpret_cast<PyObject*>(&type)).attr("__dict__")[name]);
  };
  if (PyFunction_Check(object)) {
    const PyFunctionObject* function = reinterpret_cast<PyFunctionObject*>(object);
    if (is(PyFunction_Type, "__code__")) return Shortcut(&function->func_code);
    if (is(PyFunction_Type, "__defaults__")) return Shortcut(&function->func_defaults);
    if (is(PyFunction_Type, "__kwdefaults__")) return Shortcut(&function->func_kwdefaults);
  }
  if (PyType_Check(object) && is(PyType_Type, "__mro__")) return Shortcut(&reinterpret_cast<PyTypeObject*>(object)->tp_mro);
  return {};
}

// A list of checks, each of which remembers the value that it found when it was added.
class Checks {
 public:
  explicit Checks(nb::tuple value_types) : value_types_(hold(value_types)) {}

  void add_dict(nb::dict dict) {
    Check& check = add(Kind::dict, dict, nb::handle());
    for (auto [key, value] : dict) check.items.push_back({hold(key), hold(value), 0});
    shortcuts_.back() = dict_shortcut(dict.ptr());
  }

  // Only the keys that are in one of the sets `names` matter, whether they are present or absent.
  void add_namespace(nb::dict dict, nb::tuple names) {
    for (nb::handle set : names) expect(PyAnySet_Check(set.ptr()), "names must be in sets");
    Check& check = add(Kind::names, dict, names);
    for (auto [key, value] : dict)
      if (is_named(check, key.ptr())) check.items.push_back({hold(key), hold(value), 0});
    locate(check);
    shortcuts_.back() = dict_shortcut(dict.ptr());
  }

  void add_object(nb::handle object) { add(Kind::object, object, object.type()).value = hold(instance_dict(object)); }

  void add_attribute(nb::handle descriptor, nb::handle object) {
    expect(Py_TYPE(descriptor.ptr())->tp_descr_get, "not a descriptor");
    Check& check = add(Kind::attribute, object, descriptor);
    check.value = hold(read(check));
    shortcuts_.back() = attribute_shortcut(descriptor, object.ptr());
  }

  void add_call(nb::callable function, nb::tuple arguments) {
    Check& check = add(Kind::call, arguments, function);
    check.value = hold(read(check));
  }

  void add_items(nb::callable iterate, nb::handle container) {
    Check& check = add(Kind::items, container, iterate);
    for (nb::handle item : iterate(container)) check.items.push_back({nullptr, hold(item), 0});
  }

  // The number of the first check from `start` on that fails, or -1.
  Index first_failure(std::size_t start) {
    for (std::size_t i = start; i < checks_.size(); ++i) {
      if (shortcuts_[i].holds()) continue;
      Check& check = checks_[i];
      if (!holds(check)) return Index(i);
      if (check.kind == Kind::dict || check.kind == Kind::names) shortcuts_[i] = dict_shortcut(check.subject);
    }
    return -1;
  }

  // The state often refers back to whatever owns these checks, so the collector must see the references.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Checks>(self)->held_.ptr());
    return 0;
  }

 private:
  enum class Kind { dict, names, object, attribute, call, items };

  struct Item {
    PyObject *key, *value;
    Py_ssize_t position;  // PyDict_Next finds the item from here, with no hashing.
  };

  struct Check {
    Kind kind;
    PyObject *subject, *how, *value = nullptr;
    std::vector<Item> items;
    // A new key goes to the end of a dict, so the same size and the same last key mean that none was added.
    Py_ssize_t size = 0, last_position = 0;
    nb::object last_key;
  };

  PyObject* hold(nb::handle object) {
    if (object) held_.append(object);
    return object.ptr();
  }

  Check& add(Kind kind, nb::handle subject, nb::handle how) {
    shortcuts_.emplace_back();
    return checks_.emplace_back(Check{kind, hold(subject), hold(how)});
  }

  static bool is_named(const Check& check, PyObject* key) {
    if (!PyUnicode_CheckExact(key)) return false;
    for (nb::handle set : nb::borrow<nb::tuple>(check.how))
      if (PySet_Contains(set.ptr(), key) > 0) return true;
    return false;
  }

  static nb::object read(const Check& check) {
    if (check.kind == Kind::call) return or_null(PyObject_Call(check.how, check.subject, nullptr));
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(check.subject));
    return or_null(Py_TYPE(check.how)->tp_descr_get(check.how, check.subject, type));
  }

  // Compares a namespace the slow way, and notes where its items are now.
  bool locate(Check& check) const {
    check.size = -1;
    std::size_t found = 0;
    PyObject *key, *value;
    for (Py_ssize_t at = 0, next = 0; PyDict_Next(check.subject, &next, &key, &value); at = next) {
      check.last_position = at;
      check.last_key = nb::borrow(key);
      if (!is_named(check, key)) continue;
      auto item = check.items.begin() + found;
      while (item != check.items.end() && PyUnicode_Compare(item->key, key) != 0) ++item;
      if (item == check.items.end() || !same(item->value, value, value_types_)) return false;
      item->position = at;
      std::swap(*item, check.items[found++]);
    }
    if (found != check.items.size()) return false;
    check.size = PyDict_GET_SIZE(check.subject);
    return true;
  }

  bool is_in_place(const Check& check) const {
    if (PyDict_GET_SIZE(check.subject) != check.size) return false;
    PyObject *key, *value;
    for (const Item& item : check.items) {
      Py_ssize_t at = item.position;
      if (!PyDict_Next(check.subject, &at, &key, &value) || key != item.key) return false;
      if (value != item.value && !same(item.value, value, value_types_)) return false;
    }
    if (check.size == 0) return true;
    Py_ssize_t at = check.last_position;
    return PyDict_Next(check.subject, &at, &key, &value) && key == check.last_key.ptr() &&
           !PyDict_Next(check.subject, &at, &key, &value);
  }

  bool has_same_entries(const Check& check) const {
    if (std::size_t(PyDict_GET_SIZE(check.subject)) != check.items.size()) return false;
    PyObject *key, *value;
    Py_ssize_t at = 0;
    for (const Item& item : check.items) {
      if (!PyDict_Next(check.subject, &at, &key, &value)) return false;
      if (!same(item.key, key, value_types_) || !same(item.value, value, value_types_)) return false;
    }
    return true;
  }

  bool has_same_items(const Check& check) const {
    const nb::object iterator = or_null(PyObject_CallOneArg(check.how, check.subject));
    if (!iterator || !PyIter_Check(iterator.ptr())) return false;
    for (const Item& item : check.items)
      if (!same(item.value, or_null(PyIter_Next(iterator.ptr())).ptr(), value_types_)) return false;
    return !or_null(PyIter_Next(iterator.ptr()));
  }

  bool holds(Check& check) const {
    switch (check.kind) {
      case Kind::dict: return has_same_entries(check);
      case Kind::names: return is_in_place(check) || locate(check);
      case Kind::items: return has_same_items(check);
      case Kind::object:
        return nb::handle(check.subject).type().ptr() == check.how && instance_dict(check.subject).ptr() == check.value;
      default: return same(check.value, read(check).ptr(), value_types_);
    }
  }

  nb::list held_;  // This owns everything that the checks point to.
  PyObject* value_types_;
  std::vector<Check> checks_;
  std::vector<Shortcut> shortcuts_;  // one for each check
};

PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Checks::traverse)}, {0, nullptr}};

}  // namespace

void bind_guards(nb::module_& m) {
  nb::class_<Checks>(m, "Checks", nb::type_slots(slots))
      .def(nb::init<nb::tuple>())
      .def("add_dict", &Checks::add_dict)
      .def("add_namespace", &Checks::add_namespace)
      .def("add_object", &Checks::add_object)
      .def("add_attribute", &Checks::add_attribute)
      .def("add_call", &Checks::add_call)
      .def("add_items", &Checks::add_items)
      .def("first_failure", &Checks::first_failure);
  m.def("same_value", [](nb::handle a, nb::handle b, nb::tuple value_types) { return same(a.ptr(), b.ptr(), value_types.ptr()); },
        nb::arg().none(), nb::arg().none(), nb::arg());
  m.def("instance_dict", [](nb::handle object) {
    const nb::object dict = instance_dict(object);
    return dict ? dict : nb::none();
  }, nb::arg().none());
}

}  // namespace trainer
