//! Typed kernel arguments.
//!
//! Every kernel takes one struct. [`kernel_struct!`] declares that struct with Rust types, derives its `#[repr(C)]`
//! encoding, and generates `static_assert`s that compare the encoding with the C++ struct of the same name. A mismatch
//! is thus a compile error in NVRTC, which `tests/compile.rs` detects without a GPU.

use ops::{Element, Tensor, TensorOps};

use super::driver::Buffer;
use super::stream::Stream;

/// The category of a field's C++ type; see `common/argument_checks.cuh`.
#[derive(Clone, Copy)]
pub enum FieldKind {
    ConstPointer,
    MutPointer,
    Float,
    Other,
}

/// The source text of the assertions for one program.
#[derive(Default)]
pub struct LayoutAssertions {
    pub source: String,
}

impl LayoutAssertions {
    pub fn assert_struct_size(&mut self, struct_name: &str, size: usize) {
        self.source += &format!("ASSERT_STRUCT_SIZE({struct_name}, {size});\n");
    }

    pub fn assert_field<F: KernelField>(&mut self, struct_name: &str, field_name: &str, offset: usize) {
        let size = size_of::<F::Encoded>();
        let kind = match F::KIND {
            FieldKind::ConstPointer => "CONST_POINTER",
            FieldKind::MutPointer => "MUT_POINTER",
            FieldKind::Float => "FLOAT",
            FieldKind::Other => "OTHER",
        };
        self.source += &format!("ASSERT_FIELD({struct_name}, {field_name}, {offset}, {size}, {kind});\n");
        F::assert_layout(self);
    }

    pub fn assert_kernel<A: KernelArguments>(&mut self) {
        A::assert_layout(self);
        self.source += &format!("ASSERT_KERNEL_SIGNATURE({}, {});\n", A::KERNEL_NAME, A::STRUCT_NAME);
    }
}

/// Resolves the pointers of one launch, and collects the buffers that the launch may write.
pub struct ArgumentEncoder<'a> {
    pub stream: &'a Stream,
    /// The base addresses of the buffers behind mutable pointers.
    pub written_buffers: &'a mut Vec<u64>,
}

/// A type that can be a field of a kernel's argument struct.
pub trait KernelField {
    /// The representation that the kernel receives.
    type Encoded;
    const KIND: FieldKind = FieldKind::Other;

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> Self::Encoded;

    /// Adds the assertions for this type, if it is a struct.
    fn assert_layout(_assertions: &mut LayoutAssertions) {}
}

/// The argument struct of one kernel.
pub trait KernelArguments: KernelField {
    const KERNEL_NAME: &'static str;
    const STRUCT_NAME: &'static str;
}

/// Declares a struct that has a C++ counterpart with the same name and fields. With `#[kernel(name)]` as its first
/// attribute, the struct is the argument of the kernel `name`.
macro_rules! kernel_struct {
    (
        #[kernel($kernel:ident)]
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? { $($fields:tt)* }
    ) => {
        $crate::runtime::kernel_struct! { $(#[$attribute])* $visibility struct $name $(<$lifetime>)? { $($fields)* } }

        impl $(<$lifetime>)? $crate::runtime::KernelArguments for $name $(<$lifetime>)? {
            const KERNEL_NAME: &'static str = stringify!($kernel);
            const STRUCT_NAME: &'static str = stringify!($name);
        }
    };
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_attribute:meta])* $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[$field_attribute])* $visibility $field: $type,)+
        }

        const _: () = {
            use $crate::runtime::{ArgumentEncoder, KernelField, LayoutAssertions};

            #[repr(C)]
            pub struct Encoded $(<$lifetime>)? {
                $($field: <$type as KernelField>::Encoded,)+
            }

            impl $(<$lifetime>)? KernelField for $name $(<$lifetime>)? {
                type Encoded = Encoded $(<$lifetime>)?;

                fn encode_value(&self, encoder: &mut ArgumentEncoder) -> Self::Encoded {
                    Encoded { $($field: KernelField::encode_value(&self.$field, encoder),)+ }
                }

                fn assert_layout(assertions: &mut LayoutAssertions) {
                    assertions.assert_struct_size(stringify!($name), size_of::<Self::Encoded>());
                    $(
                        let offset = std::mem::offset_of!(Self::Encoded, $field);
                        assertions.assert_field::<$type>(stringify!($name), stringify!($field), offset);
                    )+
                }
            }
        };
    };
}
pub(crate) use kernel_struct;

macro_rules! implement_scalar_field {
    ($type:ty, $encoded:ty, $kind:ident) => {
        impl KernelField for $type {
            type Encoded = $encoded;
            const KIND: FieldKind = FieldKind::$kind;

            fn encode_value(&self, _encoder: &mut ArgumentEncoder) -> $encoded {
                <$encoded>::from(*self)
            }
        }
    };
}
implement_scalar_field!(bool, i32, Other);
implement_scalar_field!(i32, i32, Other);
implement_scalar_field!(u32, u32, Other);
implement_scalar_field!(u64, u64, Other);
implement_scalar_field!(f32, f32, Float);

/// A `usize` is passed as an `int`. The limits on model dimensions and batch sizes keep counts within its range.
impl KernelField for usize {
    type Encoded = i32;

    fn encode_value(&self, _encoder: &mut ArgumentEncoder) -> i32 {
        i32::try_from(*self).expect("a count fits in 31 bits")
    }
}

impl<F: KernelField, const LENGTH: usize> KernelField for [F; LENGTH] {
    type Encoded = [F::Encoded; LENGTH];

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> Self::Encoded {
        self.each_ref().map(|element| element.encode_value(encoder))
    }

    fn assert_layout(assertions: &mut LayoutAssertions) {
        F::assert_layout(assertions);
    }
}

/// A device address, as the kernel receives it.
#[repr(transparent)]
pub struct EncodedPointer(u64);

/// `None` is passed as a null pointer.
impl<F: KernelField<Encoded = EncodedPointer>> KernelField for Option<F> {
    type Encoded = EncodedPointer;
    const KIND: FieldKind = F::KIND;

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> EncodedPointer {
        self.as_ref().map_or(EncodedPointer(0), |pointer| pointer.encode_value(encoder))
    }
}

/// A pointer into the buffer of a tensor.
#[derive(Clone, Copy)]
pub struct BufferPointer<'a, const IS_MUTABLE: bool> {
    buffer: &'a Buffer,
    byte_offset: usize,
}

/// A pointer through which a kernel only reads.
pub type DevicePointer<'a> = BufferPointer<'a, false>;
/// A pointer through which a kernel may write.
pub type DevicePointerMut<'a> = BufferPointer<'a, true>;

impl<'a, const IS_MUTABLE: bool> BufferPointer<'a, IS_MUTABLE> {
    pub fn new<D: TensorOps<Buffer<T> = Buffer>, T: Element>(tensor: &'a Tensor<D, T>) -> Self {
        Self::at_element(tensor, 0)
    }

    pub fn at_element<D: TensorOps<Buffer<T> = Buffer>, T: Element>(tensor: &'a Tensor<D, T>, index: usize) -> Self {
        Self { buffer: &tensor.buffer, byte_offset: index * size_of::<T>() }
    }
}

impl<const IS_MUTABLE: bool> KernelField for BufferPointer<'_, IS_MUTABLE> {
    type Encoded = EncodedPointer;
    const KIND: FieldKind = if IS_MUTABLE { FieldKind::MutPointer } else { FieldKind::ConstPointer };

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> EncodedPointer {
        if IS_MUTABLE {
            encoder.written_buffers.push(self.buffer.address);
        }
        EncodedPointer(encoder.stream.acquire_address(self.buffer) + self.byte_offset as u64)
    }
}

impl<D: TensorOps<Buffer<T> = Buffer>, T: Element> KernelField for &Tensor<D, T> {
    type Encoded = EncodedPointer;
    const KIND: FieldKind = FieldKind::ConstPointer;

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> EncodedPointer {
        DevicePointer::new(self).encode_value(encoder)
    }
}

impl<D: TensorOps<Buffer<T> = Buffer>, T: Element> KernelField for &mut Tensor<D, T> {
    type Encoded = EncodedPointer;
    const KIND: FieldKind = FieldKind::MutPointer;

    fn encode_value(&self, encoder: &mut ArgumentEncoder) -> EncodedPointer {
        DevicePointerMut::new(self).encode_value(encoder)
    }
}
