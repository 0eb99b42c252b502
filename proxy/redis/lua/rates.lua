-- Rate limits, as in proxy/limits/local_rates.py. An admission is { id, buckets, tokens, advance }, and a bucket
-- is { name, rpm, tpm, max_inflight }, with 0 for no limit. Its `room`, if it has one, is how far the request may fill it.

local MINUTE = 60000
local DAY_MINUTES = 1440
local in_flight, advanced = key('in_flight'), key('advanced')

-- What is drawn from a bucket, after refilling it up to now.
local function level_of(bucket)
  local stored = redis.call('HMGET', key('drawn', bucket.name), 'at', 'rpm', 'tpm', 'requests', 'tokens', 'prepaid')
  local minutes = math.max(0, now - (tonumber(stored[1]) or now)) / MINUTE
  local level = { rpm = tonumber(stored[2]) or bucket.rpm, tpm = tonumber(stored[3]) or bucket.tpm }
  local tokens = (tonumber(stored[5]) or 0) - minutes * level.tpm
  level.requests = math.max(0, (tonumber(stored[4]) or 0) - minutes * level.rpm)
  level.tokens, level.advanced = math.max(0, tokens), count(advanced, bucket.name)
  level.prepaid = math.min(level.advanced, (tonumber(stored[6]) or 0) - math.min(0, tokens))
  return level
end

local function follow_limits(level, bucket)
  for rate, drawn in pairs({ rpm = 'requests', tpm = 'tokens' }) do
    if bucket[rate] > 0 then
      if bucket[rate] < level[rate] then
        level[drawn] = math.min(level[drawn], bucket[rate])
      end
      level[rate] = bucket[rate]
    end
  end
end

local function save(bucket, level)
  if level.rpm > 0 or level.tpm > 0 then
    -- Kept until it is full again, and for a day more while requests run, but for a year at most.
    local minutes = 1 + (level.tpm > 0 and level.tokens / level.tpm or 0) + (level.advanced > 0 and DAY_MINUTES or 0)
    local drawn = key('drawn', bucket.name)
    redis.call('HSET', drawn, 'at', now, 'rpm', level.rpm, 'tpm', level.tpm,
      'requests', level.requests, 'tokens', level.tokens, 'prepaid', level.prepaid)
    redis.call('PEXPIRE', drawn, math.ceil(math.min(minutes, 365 * DAY_MINUTES) * MINUTE))
  end
end

local function standing_of(bucket, level, tokens)
  local standing = { requests = level.requests, tokens = level.tokens, advances = level.advanced - level.prepaid }
  local room = bucket.room or bucket
  if room.rpm > 0 and level.requests + 1 > room.rpm then
    standing.exceeded = 'rpm'
  elseif room.tpm > 0 and level.tokens + standing.advances + math.min(tokens, room.tpm) > room.tpm then
    standing.exceeded = 'tpm'
  elseif room.max_inflight > 0 and count(in_flight, bucket.name) >= room.max_inflight then
    standing.exceeded = 'max_inflight'
  end
  return standing
end

local function count_admission(admission, sign)
  for _, bucket in ipairs(admission.buckets) do
    add(in_flight, bucket.name, sign)
    if bucket.tpm > 0 and admission.advance > 0 then
      add(advanced, bucket.name, string.format('%d', sign * admission.advance))
    end
  end
end

local function release_admission(holder, id)
  local admission = pop(key('admissions', holder), id)
  if admission then
    count_admission(admission, -1)
  end
end

local function stored_admission(id)
  local stored = redis.call('HGET', key('admissions', replica), id)
  return stored and cjson.decode(stored) or { buckets = {}, advance = 0 }
end

function steps.put_admission(admission)
  if #admission.buckets > 0 then
    admission.since = admission.since or now
    redis.call('HSET', key('admissions', replica), admission.id, cjson.encode(admission))
    count_admission(admission, 1)
  end
end

function steps.admit(admission, caps, if_admitted)
  if opens_in() > 0 then
    return false
  end
  local balances, short = balances_of(caps)
  local levels, standings, taken = {}, {}, not short
  for place, bucket in ipairs(admission.buckets) do
    levels[place] = level_of(bucket)
    follow_limits(levels[place], bucket)
    standings[place] = standing_of(bucket, levels[place], admission.tokens)
    taken = taken and not standings[place].exceeded
  end
  for place, bucket in ipairs(admission.buckets) do
    local level = levels[place]
    if taken then
      level.requests = level.requests + (bucket.rpm > 0 and 1 or 0)
      level.advanced = level.advanced + (bucket.tpm > 0 and admission.advance or 0)
    end
    save(bucket, level)
  end
  if taken then
    steps.put_admission(admission)
    for _, step in ipairs(if_admitted) do
      run(step)
    end
  end
  return { balances = balances, standings = standings, taken = taken }
end

-- Whether `tpm` has room for all that is drawn, with this advance raised, but for the largest advance.
local function has_room_to_raise(bucket, level, admission, more)
  local drawn, largest = level.tokens + level.advanced - level.prepaid + more, admission.advance
  if drawn - largest >= level.tpm then
    each_other('admissions', admission.id, function(other)
      for _, theirs in ipairs(other.buckets) do
        if theirs.name == bucket.name and theirs.tpm > 0 then
          largest = math.max(largest, other.advance)
        end
      end
    end)
  end
  return drawn - largest < level.tpm
end

function steps.top_up(admission, caps, amount)
  if opens_in() > 0 then
    return false
  end
  local balances, short = balances_but_largest(admission.id, caps, amount)
  if short then
    return { balances = balances }
  end
  local before = stored_admission(admission.id)
  local more = admission.advance - before.advance
  for place, bucket in ipairs(admission.buckets) do
    if bucket.tpm > 0 then
      local level = level_of(bucket)
      save(bucket, level)
      if not has_room_to_raise(bucket, level, admission, more) then
        return { balances = balances, full_bucket = place }
      end
    end
  end
  release_admission(replica, admission.id)
  admission.since = before.since
  steps.put_admission(admission)
  steps.put_hold(admission.id, caps, amount)
  return { balances = balances }
end

function steps.settle(id, used_tokens, caps, cost)
  local admission = stored_admission(id)
  for _, bucket in ipairs(admission.buckets) do
    if bucket.tpm > 0 then
      local level = level_of(bucket)
      local paid = math.min(level.prepaid, admission.advance, math.max(0, now - admission.since) / MINUTE * level.tpm)
      level.tokens, level.advanced = level.tokens + math.max(0, used_tokens - paid), level.advanced - admission.advance
      level.prepaid = math.min(level.prepaid - paid, level.advanced)
      save(bucket, level)
    end
  end
  if admission.id then
    release_admission(replica, id)
  end
  release_hold(replica, id)
  spend(caps, cost)
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('admissions', holder))) do
    release_admission(holder, id)
  end
end
