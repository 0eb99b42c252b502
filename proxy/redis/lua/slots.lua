-- Carries messages between the replicas and each pool's scheduler, and never chooses. It keeps the entries
-- for the next scheduler, and counts the slots on each server. proxy/scheduling/messages.py has the forms.

local function scheduler_of(pool)
  return redis.call('HGET', schedulers, pool)
end

function steps.tell_scheduler(pool, ...)
  local scheduler = scheduler_of(pool)
  if scheduler then
    send(scheduler, 'scheduler:' .. pool, { ... })
  end
end

local function count_slots(entry, sign)
  if entry and entry.slots_given then
    add(key('slots', entry.pool), entry.slots_given.server, sign * entry.slots_given.slots)
  end
end

-- For a scheduler that hears of a ticket some time after it began to wait.
local function with_age(entry)
  entry.age_ms = now - entry.at
  return entry
end

function steps.put_entry(entry)
  local before = pop(key('entries', replica), entry.id)
  entry.replica, entry.at = replica, before and before.at or now
  redis.call('HSET', key('entries', replica), entry.id, cjson.encode(entry))
  count_slots(before, -1)
  count_slots(entry, 1)
  steps.tell_scheduler(entry.pool, 'entry', entry)
end

function steps.end_entry(id, holder)
  holder = holder or replica
  local entry = pop(key('entries', holder), id)
  if entry then
    count_slots(entry, -1)
    steps.tell_scheduler(entry.pool, 'end', { id = id, replica = holder })
  end
end

-- Gives a waiting ticket its slots, and places its hold. Without room, the scheduler hears that it still waits.
function steps.take(id, slots, hold)
  local entry = cjson.decode(redis.call('HGET', key('entries', replica), id) or 'false')
  if not entry or entry.slots_given then
    return
  end
  local limit = slots.max_active == cjson.null and math.huge or slots.max_active
  if opens_in() > 0 or count(key('slots', entry.pool), slots.server) + slots.slots > limit then
    return steps.tell_scheduler(entry.pool, 'entry', with_age(entry))
  end
  hold, entry.hold, entry.slots_given = hold or entry.hold, nil, slots
  local is_held = hold ~= cjson.null and steps.hold(unpack(hold)).placed
  steps.put_entry(entry)
  send(replica, 'replica:' .. entry.pool, { 'dispatch', id, slots, is_held })
end

-- The word of a deposed scheduler goes no further.
function steps.decide(pool, recipient, kind, id, ...)
  if scheduler_of(pool) ~= replica then
    return
  elseif kind == 'dispatch' then
    -- In the name of the ticket's replica, to which the slots and the hold belong.
    local scheduler = replica
    replica = recipient
    steps.take(id, ...)
    replica = scheduler
  else
    send(recipient, 'replica:' .. pool, { kind, id, ... })
  end
end

function steps.resign(pool, holder)
  if scheduler_of(pool) == (holder or replica) then
    redis.call('HDEL', schedulers, pool)
    publish('renew', true)
  end
end

-- Says whether the caller has the pool's lease. A holder loses it once its own has less than `margin` left.
function steps.claim(pool, margin)
  local holder = scheduler_of(pool)
  if holder ~= replica then
    if opens_in() > 0 or holder and (tonumber(redis.call('ZSCORE', leases, holder)) or 0) - margin > now then
      return false
    end
    redis.call('HSET', schedulers, pool, replica)
    local entries = {}
    for _, other in ipairs(redis.call('HKEYS', sessions)) do
      for _, stored in ipairs(redis.call('HVALS', key('entries', other))) do
        local entry = cjson.decode(stored)
        entries[#entries + 1] = entry.pool == pool and with_age(entry) or nil
      end
    end
    steps.tell_scheduler(pool, 'lease', entries)
  end
end

releasers[#releasers + 1] = function(holder)
  for _, pool in ipairs(redis.call('HKEYS', schedulers)) do
    steps.resign(pool, holder)
  end
  for _, id in ipairs(redis.call('HKEYS', key('entries', holder))) do
    steps.end_entry(id, holder)
  end
end
