//! The user's two hooks for reports: who hears them, and who names a site.

use alloc::boxed::Box;
use alloc::string::String;

use crate::base::log::print_error;
use crate::base::report::{Caller, Report, Site};
use crate::base::sync::catch_panic;

type Handler = Box<dyn Fn(&Report) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Reporter {
    pub site_hook: Option<Box<dyn Fn() -> Option<String> + Send + Sync>>,
    pub handler: Option<Handler>,
}

impl Reporter {
    pub fn site(&self, caller: Caller) -> Site {
        Site::new(caller, self.site_hook.as_ref().and_then(|hook| catch_panic(hook).flatten()))
    }

    pub fn report(&self, report: &Report) {
        match &self.handler {
            Some(handler) => catch_panic(|| handler(report)).unwrap_or(()),
            None => print_error(report),
        }
    }
}
