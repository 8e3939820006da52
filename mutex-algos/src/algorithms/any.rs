//! Any of the algorithms, chosen at run time.

use std::fmt;
use std::str::FromStr;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::{Algorithm, Ask, Step};
use crate::{Mode, Name};

/// The variants' order is part of the wire format: add to the end.
macro_rules! any_of {
    ($($text:literal => $module:ident::$Type:ident,)+) => {
        /// Any of the algorithms, chosen at run time. The default is [`Centralized`](super::Centralized).
        ///
        /// ```
        /// use entente_mutex_algos::algorithms::{AnyAlgorithm, Centralized};
        ///
        /// assert_eq!("Centralized".parse(), Ok(AnyAlgorithm::from(Centralized::new())));
        /// ```
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum AnyAlgorithm {
            $(#[doc = concat!("`", $text, "`.")] $Type(super::$module::$Type),)+
        }

        /// A message of [`AnyAlgorithm`].
        #[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum AnyMessage {
            $(#[doc = concat!("One of `", $text, "`.")] $Type(super::$module::Message),)+
        }

        impl AnyAlgorithm {
            /// The names that [`FromStr`] takes.
            pub const NAMES: &[&str] = &[$($text),+];
        }

        impl FromStr for AnyAlgorithm {
            type Err = UnknownAlgorithm;

            /// The algorithm of that name, in any letter case, with its default options.
            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_lowercase().replace('é', "e").replace(['_', ' '], "-").as_str() {
                    $($text => Ok(Self::$Type(Default::default())),)+
                    _ => Err(UnknownAlgorithm(text.to_owned())),
                }
            }
        }

        $(impl From<super::$module::$Type> for AnyAlgorithm {
            fn from(algorithm: super::$module::$Type) -> Self {
                Self::$Type(algorithm)
            }
        })+

        impl fmt::Debug for AnyMessage {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$Type(message) => message.fmt(f),)+ }
            }
        }

        impl Algorithm for AnyAlgorithm {
            type Message = AnyMessage;

            fn name(&self) -> &'static str {
                match self { $(Self::$Type(it) => it.name(),)+ }
            }

            fn named(name: &str) -> Option<Self> {
                name.parse().ok().filter(|it: &Self| it.name() == name)
            }

            #[inline]
            fn shares(&self) -> bool {
                match self { $(Self::$Type(it) => it.shares(),)+ }
            }

            #[inline]
            fn is_coordinated(&self) -> bool {
                match self { $(Self::$Type(it) => it.is_coordinated(),)+ }
            }

            fn reset(&mut self) {
                match self { $(Self::$Type(it) => it.reset(),)+ }
            }

            fn restore(&mut self, holder: NodeId, mode: Mode, step: &mut Step<'_, AnyMessage>) {
                match self {
                    $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.restore(holder, mode, step)),)+
                }
            }

            fn amend(&mut self, node: NodeId, holds: &[(Mode, u32)], step: &mut Step<'_, AnyMessage>) {
                match self {
                    $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.amend(node, holds, step)),)+
                }
            }

            #[inline]
            fn claims(&self, node: NodeId, name: &Name) -> usize {
                match self { $(Self::$Type(it) => it.claims(node, name),)+ }
            }

            fn ahead(&self, name: &Name) -> Vec<NodeId> {
                match self { $(Self::$Type(it) => it.ahead(name),)+ }
            }

            fn has_waiters(&self, name: &Name) -> bool {
                match self { $(Self::$Type(it) => it.has_waiters(name),)+ }
            }

            #[inline]
            fn request(&mut self, ask: Ask, step: &mut Step<'_, AnyMessage>) {
                match self { $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.request(ask, step)),)+ }
            }

            fn withdraw(&mut self, step: &mut Step<'_, AnyMessage>) {
                match self { $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.withdraw(step)),)+ }
            }

            #[inline]
            fn release(&mut self, mode: Mode, step: &mut Step<'_, AnyMessage>) {
                match self { $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.release(mode, step)),)+ }
            }

            #[inline]
            fn on_message(&mut self, from: NodeId, message: AnyMessage, step: &mut Step<'_, AnyMessage>) {
                match (self, message) {
                    $((Self::$Type(it), AnyMessage::$Type(message)) => {
                        step.nest(AnyMessage::$Type, |step| it.on_message(from, message, step));
                    })+
                    _ => {}
                }
            }

            fn forget(&mut self, step: &mut Step<'_, AnyMessage>) {
                match self { $(Self::$Type(it) => step.nest(AnyMessage::$Type, |step| it.forget(step)),)+ }
            }

            fn names(&self) -> usize {
                match self { $(Self::$Type(it) => it.names(),)+ }
            }
        }
    };
}

any_of! {
    "centralized" => centralized::Centralized,
    "lamport" => lamport::Lamport,
    "ricart-agrawala" => ricart_agrawala::RicartAgrawala,
    "token-ring" => token_ring::TokenRing,
    "suzuki-kasami" => suzuki_kasami::SuzukiKasami,
    "naimi-trehel" => naimi_trehel::NaimiTrehel,
    "maekawa" => maekawa::Maekawa,
}

impl Default for AnyAlgorithm {
    fn default() -> Self {
        super::Centralized::new().into()
    }
}

/// A text that names no algorithm.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no mutual exclusion algorithm is called {0:?}: choose from {names}", names = AnyAlgorithm::NAMES.join(", "))]
pub struct UnknownAlgorithm(String);
