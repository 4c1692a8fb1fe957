//! The HTML report: its template, style sheet, script and template context.

mod render;

pub use render::render_html;
