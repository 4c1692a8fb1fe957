// The assertions that compare a kernel's argument struct with its Rust declaration. The host appends one use of these
// macros per struct, field and kernel to every program (see `runtime/arguments.rs`).
#pragma once
#include "common/common.cuh"

template <class A, class B>
constexpr bool IS_SAME_TYPE = false;
template <class A>
constexpr bool IS_SAME_TYPE<A, A> = true;

template <class T>
constexpr bool IS_CONST_POINTER = false;
template <class T>
constexpr bool IS_CONST_POINTER<const T*> = true;

template <class T>
constexpr bool IS_POINTER = false;
template <class T>
constexpr bool IS_POINTER<T*> = true;

// The host tracks write hazards from its own field types, so a read-only pointer must be `const` here.
#define IS_KIND_CONST_POINTER(type) IS_CONST_POINTER<type>
#define IS_KIND_MUT_POINTER(type) (IS_POINTER<type> && !IS_CONST_POINTER<type>)
#define IS_KIND_FLOAT(type) IS_SAME_TYPE<type, float>
#define IS_KIND_OTHER(type) (!IS_POINTER<type> && !IS_SAME_TYPE<type, float>)

// NVRTC has no `offsetof`; this is the intrinsic that the macro expands to in its front end.
#define FIELD_OFFSET(Struct, field) u64(__INTADDR__(&(static_cast<Struct*>(nullptr)->field)))

#define ASSERT_STRUCT_SIZE(Struct, size) \
  static_assert(sizeof(Struct) == size, #Struct " has " #size " bytes on the host")

#define ASSERT_FIELD(Struct, field, offset, size, kind)                                                            \
  static_assert(FIELD_OFFSET(Struct, field) == offset, #Struct "::" #field " has offset " #offset " on the host"); \
  static_assert(sizeof(Struct::field) == size, #Struct "::" #field " has " #size " bytes on the host");            \
  static_assert(IS_KIND_##kind(decltype(Struct::field)), #Struct "::" #field " has kind " #kind " on the host")

#define ASSERT_KERNEL_SIGNATURE(kernel, Struct) \
  static_assert(IS_SAME_TYPE<decltype(kernel), void(Struct)>, #kernel " takes one " #Struct " on the host")
