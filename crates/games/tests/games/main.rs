//! Tests of both games through their shared interface.

mod action;
mod helpers;
mod mario;
mod nibble;
