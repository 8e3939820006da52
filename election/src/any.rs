//! Any of the elections, chosen at run time.

use std::fmt;
use std::str::FromStr;

use entente_core::{Context, Effect, Never, NodeId, Protocol};
use serde::{Deserialize, Serialize};

use crate::{Call, Elected, Election};

/// The variants' order is part of the wire format: add to the end.
macro_rules! any_of {
    ($($text:literal => $module:ident::$Type:ident,)+) => {
        /// Any of the elections, chosen at run time. The default is [`Bully`](crate::Bully).
        ///
        /// ```
        /// use entente_election::{AnyElection, Bully};
        ///
        /// assert_eq!("Bully".parse(), Ok(AnyElection::from(Bully::new())));
        /// ```
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum AnyElection {
            $(#[doc = concat!("`", $text, "`.")] $Type(crate::$module::$Type),)+
        }

        /// A message of [`AnyElection`].
        #[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum AnyMessage {
            $(#[doc = concat!("One of `", $text, "`.")] $Type(crate::$module::Message),)+
        }

        impl AnyElection {
            /// The names that [`FromStr`] takes.
            pub const NAMES: &[&str] = &[$($text),+];
        }

        impl FromStr for AnyElection {
            type Err = UnknownElection;

            /// The election of that name, in any letter case.
            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_lowercase().as_str() {
                    $($text => Ok(Self::$Type(Default::default())),)+
                    _ => Err(UnknownElection(text.to_owned())),
                }
            }
        }

        $(impl From<crate::$module::$Type> for AnyElection {
            fn from(election: crate::$module::$Type) -> Self {
                Self::$Type(election)
            }
        })+

        impl fmt::Debug for AnyMessage {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$Type(message) => message.fmt(f),)+ }
            }
        }

        impl Protocol for AnyElection {
            type Message = AnyMessage;
            type Request = Call;
            type Event = Elected;
            type Record = Never;
            type Timer = ();

            fn on_request(&mut self, call: Call, cx: &mut Context<'_, Self>) {
                match self { $(Self::$Type(it) => nest(cx, AnyMessage::$Type, |cx| it.on_request(call, cx)),)+ }
            }

            fn on_message(&mut self, from: NodeId, message: AnyMessage, cx: &mut Context<'_, Self>) {
                match (self, message) {
                    $((Self::$Type(it), AnyMessage::$Type(message)) => {
                        nest(cx, AnyMessage::$Type, |cx| it.on_message(from, message, cx));
                    })+
                    _ => {}
                }
            }

            fn on_timer(&mut self, (): (), cx: &mut Context<'_, Self>) {
                match self { $(Self::$Type(it) => nest(cx, AnyMessage::$Type, |cx| it.on_timer((), cx)),)+ }
            }
        }

        impl Election for AnyElection {
            fn name(&self) -> &'static str {
                match self { $(Self::$Type(it) => it.name(),)+ }
            }

            fn named(name: &str) -> Option<Self> {
                name.parse().ok()
            }
        }
    };
}

any_of! {
    "bully" => bully::Bully,
    "ring" => ring::Ring,
    "race" => race::Race,
}

fn nest<E: Election<Timer = ()>>(
    cx: &mut Context<'_, AnyElection>,
    wrap: fn(E::Message) -> AnyMessage,
    step: impl FnOnce(&mut Context<'_, E>),
) {
    cx.nest(|effect: Effect<E>| effect.lift(wrap, Some, |never| never, |()| ()), step);
}

impl Default for AnyElection {
    fn default() -> Self {
        crate::Bully::new().into()
    }
}

/// A text that names no election.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no election is called {0:?}: choose from {names}", names = AnyElection::NAMES.join(", "))]
pub struct UnknownElection(String);
