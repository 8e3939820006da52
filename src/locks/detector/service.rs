//! What views tell the locks, passed on to them and to edge chasing.

use entente_core::{NodeId, Service, SessionEvent, Settings, View};

use super::{Cx, Detector, VICTIM_SETTING, victim_in};

impl Service for Detector {
    fn resume(&mut self, view: &View, cx: &mut Cx<'_>) {
        self.in_locks(cx, |locks, cx| locks.resume(view, cx));
        self.tell_members(cx);
    }

    /// Edge chasing is left with no members, so it confirms no deadlock and aborts nobody between views.
    fn suspend(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Service::suspend);
        self.tell_members(cx);
    }

    fn lapse(&mut self, cx: &mut Cx<'_>) {
        self.in_locks(cx, Service::lapse);
    }

    #[inline]
    fn needs_new_view(&self) -> bool {
        self.locks.needs_new_view()
    }

    #[inline]
    fn is_coordinated(&self) -> bool {
        self.locks.is_coordinated()
    }

    fn change_view(&mut self, view: &View, cx: &mut Cx<'_>) {
        self.in_locks(cx, |locks, cx| locks.change_view(view, cx));
        self.tell_members(cx);
    }

    fn on_session(&mut self, event: SessionEvent, cx: &mut Cx<'_>) {
        self.in_locks(cx, |locks, cx| locks.on_session(event, cx));
    }

    fn has_reported(&self, client: NodeId) -> bool {
        self.locks.has_reported(client)
    }

    fn is_idle(&self) -> bool {
        self.locks.is_idle()
    }

    /// A rule of the user's own can't be learned, so each node must be given that itself.
    fn configure(&mut self, settings: &Settings, cx: &mut Cx<'_>) {
        self.probes.set_victim(victim_in(settings).unwrap_or(self.own_victim));
        self.in_locks(cx, |locks, cx| locks.configure(settings, cx));
    }

    fn is_coordinated_under(&self, settings: &Settings) -> bool {
        self.locks.is_coordinated_under(settings)
    }

    fn objection_to(&self, settings: &Settings, own: &Settings) -> Option<String> {
        let rule = settings.get(VICTIM_SETTING).filter(|rule| own.get(VICTIM_SETTING) != Some(rule));
        match rule.filter(|_| victim_in(settings).is_none()) {
            Some(rule) => {
                Some(format!("it wasn't set up with a deadlock victim that is `{}`", rule.escape_debug()))
            }
            None => self.locks.objection_to(settings, own),
        }
    }
}
