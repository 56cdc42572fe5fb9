//! The live table on a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};

use super::{Order, Top};
use crate::table;

const KEYS: &str = "q quits, the arrows scroll, and o, n, u and b sort by open, new, unanswered and bytes";
const KEY_PATIENCE: Duration = Duration::from_millis(100);
const LEAST_REST: Duration = Duration::from_secs(1);

pub fn is_available() -> bool {
    io::stdout().is_terminal() && io::stdin().is_terminal()
}

/// Gives the terminal back, however the table ends.
struct Screen;

impl Screen {
    fn open() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        _ = terminal::disable_raw_mode();
    }
}

/// Shows `first`, and then what `fetch` returns, until a key ends it.
pub fn show(first: Top, mut fetch: impl FnMut() -> Result<Top, String> + Send + 'static) -> io::Result<()> {
    let (sender, samples) = mpsc::sync_channel(0);
    // A slow sample must not hold up the keys, and earns the node a rest as long.
    std::thread::Builder::new().spawn(move || {
        let mut rest = LEAST_REST;
        loop {
            std::thread::sleep(rest);
            let (started, sample) = (Instant::now(), fetch());
            rest = started.elapsed().max(LEAST_REST);
            if sender.send(sample).is_err() {
                return;
            }
        }
    })?;
    let (_screen, mut sample, mut order, mut scrolled) = (Screen::open()?, Ok::<_, String>(first), Order::default(), 0);
    loop {
        sample.iter_mut().for_each(|top| top.sort(order));
        // Old numbers must not pass for current.
        let text = sample.as_ref().map_or_else(|error| table::plain(error), Top::to_string);
        let page = draw(&text, &mut scrolled)?;
        let event = loop {
            match samples.try_recv() {
                Ok(next) => {
                    sample = next;
                    break None;
                }
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) if event::poll(KEY_PATIENCE)? => break Some(event::read()?),
                Err(TryRecvError::Empty) => {}
            }
        };
        let Some(Event::Key(key)) = event else { continue };
        match key.code {
            _ if key.kind == KeyEventKind::Release => {}
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('o') => order = Order::Open,
            KeyCode::Char('n') => order = Order::New,
            KeyCode::Char('u') => order = Order::Unanswered,
            KeyCode::Char('b') => order = Order::Bytes,
            KeyCode::Down => scrolled += 1,
            KeyCode::Up => scrolled = scrolled.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => scrolled += page,
            KeyCode::PageUp => scrolled = scrolled.saturating_sub(page),
            _ => {}
        }
    }
}

/// Keeps the first line at the top. Returns how many others fit.
fn draw(text: &str, scrolled: &mut usize) -> io::Result<usize> {
    // `kubectl exec` gives the size only after the start.
    let (width, height) = terminal::size().ok().filter(|size| size.0 > 0 && size.1 > 0).unwrap_or((80, 24));
    let (page, mut lines) = (usize::from(height).saturating_sub(2), text.lines());
    let cut = |line: &str| String::from_iter(line.chars().take(width.into()));
    let (head, mut out) = (lines.next().unwrap_or_default(), Vec::new());
    *scrolled = (*scrolled).min(lines.clone().count().saturating_sub(page));
    queue!(out, cursor::MoveTo(0, 0), Clear(ClearType::All), Print(cut(head).reverse()))?;
    for line in lines.skip(*scrolled).take(page) {
        queue!(out, cursor::MoveToNextLine(1), Print(cut(line)))?;
    }
    queue!(out, cursor::MoveTo(0, height - 1), Print(cut(KEYS).dim()))?;
    io::stdout().write_all(&out).and_then(|()| io::stdout().flush()).map(|()| page)
}
