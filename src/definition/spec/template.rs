//! Reads the fields that contain `{{placeholders}}`, and rejects Jinja syntax in them.

use super::diagnostics::quote_names;
use super::field::Field;
use super::reader::{RawComponent, Reader};
use crate::base::error::Error;
use crate::format::template;

/// The cost of testing whether one `{` starts a placeholder or a Jinja construct.
const BRACE_STEPS: usize = 30;

impl<'a> Reader<'a> {
    /// Calls `read`, treating every string that it reads as a template.
    pub fn read_as_templates<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        self.is_reading_templates = true;
        let result = read(self);
        self.is_reading_templates = false;
        result
    }

    pub fn read_template_field(
        &mut self,
        component: RawComponent<'a>,
        name: &'a str,
    ) -> Option<String> {
        self.read_as_templates(|reader| reader.read_string_field(component, name))
    }

    pub fn require_template_field(&mut self, component: RawComponent<'a>, name: &'a str) -> String {
        self.read_as_templates(|reader| reader.require_string_field(component, name))
    }

    /// Reports the first Jinja construct in `field`, if it is being read as a template.
    /// heddle would otherwise send the construct unrendered.
    pub fn check_template(&mut self, field: Field<'a>) -> Option<()> {
        let Some(text) = field.node.as_text().filter(|_| self.is_reading_templates) else {
            return Some(());
        };
        self.charge_steps(2 * text.len() + BRACE_STEPS * text.matches('{').count(), field.node)?;
        if let Some(range) = template::find_jinja(text) {
            let location = field.node.locate_in_string(range.start, "{");
            let message = format!(
                "{field} contains Jinja syntax at {}, which heddle does not render",
                quote_names([&text[range]])
            );
            self.report_error(Error::new(message).with_location(location).with_hint(
                "write a plain {{name}}, and supply the value or the literal text as that input",
            ));
        }
        Some(())
    }
}
