//! An engine's memory as statics, in one declaration.

use heapless::Vec;
use static_cell::ConstStaticCell;

/// Declares static [`Storage`](crate::Storage) for a constant [`Capacity`](crate::Capacity), a
/// session type and, if the handler takes any, a message type.
///
/// It gives `Some` the first time that it is reached, and `None` after that. It is set up in
/// place, so it takes no flash, and no more stack than one connection's record.
///
/// ```
/// use millpond_core::{Capacity, Storage, static_storage};
///
/// fn storage() -> Option<Storage<'static, u32>> {
///     static_storage!(Capacity::minimal(4, 256, 258), u32)
/// }
/// assert_eq!(storage().unwrap().slots.len(), 4);
/// assert!(storage().is_none());
/// ```
///
/// A capacity that fails its [check](crate::Capacity::check) does not compile:
///
/// ```compile_fail,E0080
/// use millpond_core::{Capacity, static_storage};
///
/// let storage = static_storage!(Capacity::minimal(4, 256, 255), u32);
/// ```
#[macro_export]
macro_rules! static_storage {
    ($capacity:expr, $session:ty $(,)?) => {
        $crate::static_storage!($capacity, $session, ())
    };
    ($capacity:expr, $session:ty, $message:ty $(,)?) => {{
        // Items in a macro are not hygienic, so this name must differ from any in `$capacity`.
        const MILLPOND_CAPACITY: $crate::Capacity = match $capacity.check() {
            Ok(()) => $capacity,
            Err(fault) => panic!("{}", fault),
        };
        (|| {
            Some($crate::Storage {
                capacity: MILLPOND_CAPACITY,
                slots: $crate::static_storage!(@table
                    $crate::pool::Entry<$crate::engine::Slot<'static>>, MILLPOND_CAPACITY.connections
                )?,
                sessions: $crate::static_storage!(@table
                    Option<$session>, MILLPOND_CAPACITY.connections
                )?,
                records: $crate::static_storage!(@table
                    $crate::pool::BlockRecord<'static>, MILLPOND_CAPACITY.records()
                )?,
                messages: $crate::static_storage!(@table
                    $crate::engine::DeferredMessage<$message>, MILLPOND_CAPACITY.messages
                )?,
                words: $crate::static_storage!(@table u64, MILLPOND_CAPACITY.words())?,
            })
        })()
    }};
    (@table $item:ty, $len:expr) => {{
        static MILLPOND_TABLE: $crate::engine::StaticTable<$item, { $len }> = $crate::engine::StaticTable::new();
        MILLPOND_TABLE.take()
    }};
}

/// A static table that starts uninitialised, so that it has no image in flash.
/// [`static_storage!`](crate::static_storage) declares these.
pub struct StaticTable<T, const N: usize>(ConstStaticCell<Vec<T, N>>);

impl<T: Default, const N: usize> StaticTable<T, N> {
    /// A table that has not been taken.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(ConstStaticCell::new(Vec::new()))
    }

    /// The table, filled one item at a time, unless it was taken before.
    pub fn take(&'static self) -> Option<&'static mut [T]> {
        if N == 0 {
            return Some(&mut []);
        }
        let table = self.0.try_take()?;
        while table.push(T::default()).is_ok() {}
        Some(table)
    }
}
