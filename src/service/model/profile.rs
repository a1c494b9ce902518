//! What earlier calls have shown about each server and model.

use std::sync::{Arc, Mutex};

use super::repair::Repair;
use crate::lock;

#[derive(Clone, Default)]
pub(super) struct ServerProfile {
    pub repairs: Vec<Repair>,
    /// The estimated request size that fits the context window, once a request has overflowed.
    pub max_request_size: Option<usize>,
    /// The warnings and notices that have been emitted.
    reported_messages: Vec<String>,
}

/// Profiles by server and model. Clones share them.
#[derive(Clone, Default)]
pub struct ServerProfiles(Arc<Mutex<Vec<(String, ServerProfile)>>>);

impl ServerProfiles {
    /// Calls `update` with the profile `key`, which it creates if necessary.
    pub(super) fn update_profile(&self, key: &str, update: &mut dyn FnMut(&mut ServerProfile)) {
        let mut profiles = lock(&self.0);
        let index = profiles.iter().position(|entry| entry.0 == key).unwrap_or(profiles.len());
        if index == profiles.len() {
            profiles.push((key.into(), ServerProfile::default()));
        }
        update(&mut profiles[index].1);
    }

    /// Returns true the first time that it is called with this `key` and `message`.
    pub(super) fn mark_reported(&self, key: &str, message: &str) -> bool {
        let mut is_new = false;
        self.update_profile(key, &mut |profile| {
            is_new = !profile.reported_messages.iter().any(|reported| reported == message);
            profile.reported_messages.extend(is_new.then(|| message.into()));
        });
        is_new
    }
}
